"""Times a loaded model and transformers' pipeline in turn, on one short text at a time.

    python -m tools.bench.race.one_text DATA_FOLDER

Neither has seen the texts or been warmed up, so a pause at a new length shows as the slowest call.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

import tpukit
from tools.bench.race import samples
from tools.bench.race.cases import SENTIMENT
from tpukit.devices import host

BLOCK = 20  # calls in a turn, since one side's threads spin for a while after its last


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/")
    parser.add_argument("--texts", type=int, default=200)
    parser.add_argument("--model", default=SENTIMENT)
    options = parser.parse_args()
    rows = samples.read(options.data / "sst2/dev.tsv", "classification")[: options.texts]
    texts, precision = [row["text"] for row in rows], host.cpu().precision

    ours = tpukit.load(options.model, device="cpu")
    theirs = transformers.pipeline(
        "text-classification", options.model, device="cpu", dtype=getattr(torch, precision)
    )
    contenders = {
        "tpukit.load": lambda text: ours(text)["prediction"],
        "pipeline": lambda text: theirs(text)[0]["label"],
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    answers: dict[str, list[str]] = {name: [] for name in contenders}
    for start in range(0, len(texts), BLOCK):
        for name, answer in contenders.items():
            for text in texts[start : start + BLOCK]:
                began = time.perf_counter()
                answers[name].append(answer(text))
                times[name].append(1000 * (time.perf_counter() - began))

    print(f"Milliseconds for each of {len(texts)} texts, in {precision}")
    for name, own in times.items():
        middle, mean = statistics.median(own), statistics.mean(own)
        print(f"  {name:12} median {middle:.1f}, mean {mean:.1f}, slowest {max(own):.1f}")
    same = statistics.mean(map(str.__eq__, *answers.values()))
    print(f"  {same:.1%} of answers agree")
    return 0 if same >= 0.97 else 1


if __name__ == "__main__":
    sys.exit(main())

"""Peak RAM of a command, over all its processes, on generated data and on a tenth of it.

    python -m tools.bench.host_memory text|arrays|pairs|pretraining

`text` prepares a 1.7 GB file. `arrays` (3 million rows) and `pairs` (276,000) train a one-layer
model from raw input, so that the model's own memory hides nothing. `pretraining` makes 50 updates
of a 6-layer RoBERTa with 60,000 words from the 1.7 GB file, at full size only.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from tools.bench import generated
from tpukit.devices.table import GIB

CORPUS_BYTES = 1_700_000_000


def measure(command: str, **flags: Any) -> str:
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    started, peak = time.time(), 0
    with psutil.Popen([sys.executable, "-m", "tpukit", command, *arguments]) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return f"{command} peaked at {peak / GIB:.2f} GiB, in {time.time() - started:.0f} s"


def run(case: str, share: float, folder: Path) -> str:
    flags = {"model": generated.MODEL, "output_dir": folder / "out", "cache_dir": folder / "cache"}
    if case in ("arrays", "pairs"):
        if case == "arrays":
            files = generated.write_arrays(folder, int(3_000_000 * share))
        else:
            files = generated.write_pairs(folder / "pairs.tsv", int(276_000 * share))
        flags.update(from_scratch=True, config_overrides=generated.TINY, max_steps=500)
        return measure("train", train_files=files, logging_steps=500, **flags)

    corpus = folder / "corpus.txt"
    documents = generated.write_text(corpus, int(CORPUS_BYTES * share))
    if case == "text":
        result = measure("prepare", input_files=corpus, **flags)
        found = json.loads((folder / "out/manifest.json").read_text())["examples"]
        return f"{result}; {found:,} of {documents:,} documents are in the output"

    words = folder / "tokenizer"
    flags.update(model="FacebookAI/roberta-base")
    first = measure(
        "tokenizer", **{**flags, "output_dir": words}, input_files=corpus, vocab_size=60000
    )
    recipe = {"flagfile": "configs/mlm_roberta_6_layers.flags", "tokenizer": words, "max_steps": 50}
    return f"{first}; {measure('train', **recipe, train_files=corpus, logging_steps=10, **flags)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["text", "arrays", "pairs", "pretraining"])
    case = parser.parse_args().case
    for share in (1.0,) if case == "pretraining" else (0.1, 1.0):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{case}, {share:.0%} of the data: {run(case, share, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()

"""Times tpukit and its peers in turn on the CPU, in real tokens a second.

    python -m tools.bench.training_speed TRAIN_FILE --legacy_python=.venv-legacy/bin/python

Each trains on a random sample of the file, after some untimed updates. The slower ones get fewer
updates. `--legacy_python` has tf_keras and transformers 4; `make test-legacy` sets one up.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tpukit.data.chunk import Columns
from tpukit.data.readers import open_source
from tpukit.devices import host

PEERS = Path(__file__).parent / "peers"
JOB = {
    "model": "distilbert/distilbert-base-uncased",
    "batch_size": 32,
    "length": 128,
    "learning_rate": 2e-5,
}


def sample(path: str, updates: int) -> dict[str, Any]:
    chunks = open_source(path, Columns()).chunks()
    rows = [row for chunk in chunks for row in zip(*chunk.texts, chunk.labels or (), strict=True)]
    *texts, labels = zip(*random.Random(0).sample(rows, updates * 32), strict=True)
    return {"texts": texts, "labels": list(map(int, labels))}


def time_peer(python: str, script: str, path: str, updates: int, **settings: Any) -> list[float]:
    job = {**JOB, **sample(path, updates + 2), "warmup": 2, **settings}
    done = subprocess.run(
        [python, PEERS / script], input=json.dumps(job), capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(done.stdout.splitlines()[-1])["tokens_per_second"]]


def time_tpukit(path: str, updates: int) -> list[float]:
    """The command itself. Its first third is warmup: a CPU compiles once for each row count."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {**JOB, "train_files": path, "output_dir": folder, "device": "cpu"}
        flags.update(
            max_seq_length=flags.pop("length"), logging_steps=updates, max_steps=3 * updates
        )
        command = [
            sys.executable,
            "-m",
            "tpukit",
            "train",
            *(f"--{k}={v}" for k, v in flags.items()),
        ]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["tokens_per_second"] for line in lines[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("--legacy_python", required=True)
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    path, updates = options.train_file, options.updates
    bfloat16 = host.cpu().precision == "bfloat16"
    print(f"This CPU {'has' if bfloat16 else 'lacks'} bfloat16 instructions.")

    def pytorch(updates: int, tuned: bool) -> list[float]:
        return time_peer(
            sys.executable, "pytorch_loop.py", path, updates, tuned=tuned, bfloat16=bfloat16
        )

    contenders = {
        "tpukit": lambda: time_tpukit(path, updates),
        "TensorFlow script": lambda: time_peer(
            options.legacy_python, "tf_script.py", path, updates // 5
        ),
        "PyTorch, defaults": lambda: pytorch(updates // 4, tuned=False),
        "PyTorch, tuned": lambda: pytorch(updates, tuned=True),
    }
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, measure in contenders.items():
            speeds[name] += measure()
    ours = statistics.harmonic_mean(speeds["tpukit"])
    for name, found in speeds.items():
        mean = statistics.harmonic_mean(found)
        spread = f"({min(found):,.0f} to {max(found):,.0f})"
        print(f"{name:20}{mean:8,.0f} tokens/s {spread:18} tpukit is {ours / mean:.2f}x")


if __name__ == "__main__":
    main()

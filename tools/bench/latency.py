"""Times how long the commands take to start, and how they grow with ten times the data.

    python -m tools.bench.latency DATA_FOLDER

Each figure is of a whole process. Run it twice if the Hub's models are not cached yet.
"""

import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tpukit.devices.table import GIB

BERT = "--model=google-bert/bert-base-uncased"
SMALL = "--model=sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES = (6_000, 60_000)


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float
    gib: float


def run(*arguments: str, until: Path | None = None) -> Cost:
    """To the end of the command, or to the first line that it writes to the file `until`."""
    started, expected = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "tpukit", *arguments]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if until and not expected and until.exists() and until.stat().st_size:
                os.kill(process.pid, signal.SIGKILL)
                expected = -signal.SIGKILL
            time.sleep(0.01)
        if (status := os.waitstatus_to_exitcode(ended[1])) != expected:
            log.seek(0)
            sys.exit(f"{log.read()}tpukit {arguments[0]} ended with {status}.")
    return Cost(time.perf_counter() - started, ended[2].ru_maxrss * 1024 / GIB)


def start(table: Path, folder: Path) -> None:
    training = (BERT, f"--train_files={table}", f"--cache_dir={folder}/cache", "--logging_steps=1")
    costs = {
        "--help": run("--help"),
        "plan": run("plan", BERT, "--accelerator=v3-8"),
        "train, to its first update": run(
            "train", *training, f"--output_dir={folder}/first", until=folder / "first/metrics.jsonl"
        ),
    }
    for name, cost in costs.items():
        print(f"{name}: {cost.seconds:.2f} s", flush=True)


def growth(table: Path, folder: Path) -> None:
    lines = table.read_text(encoding="utf-8").splitlines(keepends=True)
    for examples in EXAMPLES:
        part, model = folder / f"{examples}.tsv", folder / f"model-{examples}"
        part.write_text("".join(lines[: examples + 1]), encoding="utf-8")
        commands = {
            "prepare": (SMALL, f"--input_files={part}", f"--output_dir={folder}/{examples}"),
            "train": (
                *(SMALL, f"--train_files={part}", f"--output_dir={model}"),
                *("--num_train_epochs=1", "--batch_size=128"),
            ),
            "evaluate": (f"--model={model}", f"--test_files={part}"),
            "predict": (f"--model={model}", f"--input_files={part}"),
        }
        for name, flags in commands.items():
            cost = run(name, *flags, f"--cache_dir={folder}/cache")
            print(f"{name}, {examples:,}: {cost.seconds:.1f} s, {cost.gib:.2f} GiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (start, growth):
            measure(Path(sys.argv[1], "sst2/train.tsv"), Path(scratch))

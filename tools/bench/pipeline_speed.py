"""Times the training pipeline alone, packing included, and resuming late in a long epoch.

python -m tools.bench.pipeline_speed [--resume_examples=3000000]
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from tools.bench import generated
from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.devices import startup, table
from tpukit.jobs.job import Job


def feeds(folder: str, rows: int, length: int, batch_sizes: list[int]) -> list[Any]:
    """Feeds for a v3-8, over examples of every length up to `length`."""
    from tpukit.data.pipeline import Feed

    files, found = generated.write_arrays(Path(folder), rows, length), []
    for size in batch_sizes:
        flags = {"train_files": files, "cache_dir": folder, "batch_size": size}
        job = Job(Config.from_options(model=generated.MODEL, **flags))
        records = job.records(job.find("train_files"), Request(shuffled=True, labelled=True))
        job.task = job.task.settled(records.manifest)
        layout = job.planner(records.manifest, table.lookup("v3-8")).choose().layout
        found.append(Feed(records, layout, job.task.targets(records.manifest)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume_examples", type=int, default=0)
    examples = parser.parse_args().resume_examples
    startup.load_tensorflow()

    for length in (128, 512) if not examples else ():
        with tempfile.TemporaryDirectory() as folder:
            for feed in feeds(folder, 40_960, length, [32, 1024]):
                size = feed.layout.batch_size
                started = time.perf_counter()
                for _ in feed.training(seed=0, first_step=0).take(2 * 40_960 // size):
                    pass
                speed = 2 * 40_960 / (time.perf_counter() - started)
                print(f"length {length}, batch {size}: {speed:,.0f} examples/s", flush=True)

    if examples:
        with tempfile.TemporaryDirectory() as folder:
            (feed,) = feeds(folder, examples, 16, [32])
            for step in (0, examples // 32 - 10):
                started = time.perf_counter()
                next(iter(feed.training(seed=0, first_step=step)))
                print(f"first update at step {step:,}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()

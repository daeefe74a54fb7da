"""Times exported updates on this machine's GPU, and PyTorch's on the same examples.

    python -m tools.bench.gpu.race FOLDER [JOB ...] [--peers=tuned] [--save=FILE.jsonl]

It needs JAX, PyTorch and transformers, and neither TensorFlow nor tpukit's own dependencies. The
exit status is 1 if a loss is not finite, or a first update differs from the exporting machine's.
"""

import argparse
import gc
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.gpu import exported
from tools.bench.gpu.exported import Exported
from tools.bench.gpu.jobs import CHECKS, WITHOUT_PEER

ROUNDS = 3
PROFILED_UPDATES = 4


def timed(update: Any) -> float:
    """The milliseconds of an update: the median of some rounds, after one that warms up."""
    times = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        loss = update.run()["loss"]
        times.append(1e3 * (time.perf_counter() - started) / update.updates)
        if not math.isfinite(loss):
            sys.exit("The loss is not finite.")
    return round(statistics.median(times[1:]), 2)


def time_ours(path: Path, show_kernels: bool) -> dict[str, Any]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    from tools.bench.gpu.ours import Update

    job = Exported.read(path)
    update = Update(job)
    first = update.run(most=1)
    for name in ("loss", "grad_norm") if "first" in job.facts else ():
        print(f"  {name}: {first[name]:.4f} here, {job.facts['first'][name]:.4f} on the CPU")
        if not np.isclose(first[name], job.facts["first"][name], rtol=0.02):
            sys.exit("The first update differs.")
    result = {"device": update.device, "ms": timed(update), "bytes": update.bytes}
    if show_kernels:
        spent, calls = update.kernels(min(PROFILED_UPDATES, update.updates))
        _show(spent, calls)
    return {
        "job": job.name,
        **job.facts["work"],
        **result,
        "compile_seconds": round(update.compile_seconds),
    }


def time_peer(path: Path, peer: str) -> float:
    import torch

    from tools.bench.gpu.pytorch import Update

    milliseconds = timed(Update(Exported.read(path), peer))
    gc.collect()
    torch.cuda.empty_cache()
    return milliseconds


def _show(spent: Counter[str], calls: Counter[str]) -> None:
    kinds: dict[str, np.ndarray] = {}
    for name in spent:
        is_matmul = any(word in name for word in ("nvjet", "xmma", "cutlass"))
        kind = "cuBLAS" if is_matmul else name.rstrip("0123456789_")[:48]
        kinds[kind] = kinds.get(kind, 0) + np.array([spent[name], calls[name]])
    print(f"  {spent.total():8.2f} ms in {calls.total():.0f} kernels")
    for kind, (ms, number) in sorted(kinds.items(), key=lambda pair: -pair[1][0])[:14]:
        print(f"  {ms:8.2f} ms {number:6.0f} x {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", help="all in the folder by default")
    parser.add_argument("--peers", default="trainer,tuned", help="may be empty")
    parser.add_argument("--kernels", action="store_true", help="shows where the time goes")
    parser.add_argument("--save", type=Path, help="adds a line for each job, for the planner's fit")
    options = parser.parse_args()
    paths = exported.paths(options.folder, options.jobs)

    # Each framework keeps the GPU's memory until its process ends.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as process:
        for path in paths:
            line = process.submit(time_ours, path, options.kernels).result()
            print(
                f"{path.stem}: tpukit {line['ms']} ms, {line['bytes'] / 2**30:.2f} GiB, compiled "
                f"in {line['compile_seconds']} s on {line['device']}",
                flush=True,
            )
            if options.save and path.stem not in CHECKS | WITHOUT_PEER:
                with options.save.open("a") as file:
                    print(json.dumps(line), file=file)
    with ProcessPoolExecutor(1, spawn) as process:
        raced = [path for path in paths if path.stem not in CHECKS | WITHOUT_PEER]
        for path, peer in itertools.product(raced, filter(None, options.peers.split(","))):
            milliseconds = process.submit(time_peer, path, peer).result()
            print(f"{path.stem}: PyTorch, {peer} {milliseconds} ms", flush=True)


if __name__ == "__main__":
    main()

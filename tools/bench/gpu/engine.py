"""Runs tpukit's own JAX engine on this machine's GPU, fed the batches that `export` packed.

    python -m tools.bench.gpu.engine FOLDER [JOB ...] [--device=cpu]

It needs only JAX and Keras. A check is trained on the device and on the CPU, and the exit status
is 1 unless both losses fall alike. Any other job is timed with attention's dropout and without it,
which is when cuDNN applies. The times include sending the batches from the host.
"""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")

import numpy as np

from tools.bench.gpu import exported
from tools.bench.gpu.exported import Exported, starting_value
from tools.bench.gpu.jobs import CHECKS
from tools.bench.gpu.race import timed
from tpukit.config import Maths
from tpukit.engines.jax.connect import connect
from tpukit.models.architecture import Architecture
from tpukit.models.heads import HEADS
from tpukit.models.spec import ModelSpec
from tpukit.planner.layout import Layout
from tpukit.training.step import TrainStep, assemble

_ROUNDS, _SEEN = 10, 4  # a check goes so many times over so many batches


class Update:
    def __init__(self, job: Exported, device: str, rate: float = 2e-5, **config: Any) -> None:
        self.engine, work = connect(device), job.facts["work"]
        task, outputs, lora_rank = work["head"]
        head = HEADS[task].sized(ModelSpec.from_config({**job.facts["config"], **config}), outputs)
        layout, maths = Layout(**work["layout"]), Maths(learning_rate=rate, seed=0)
        network, optimizer = assemble(
            self.engine, Architecture(head, lora_rank), layout.precision, maths, 1000
        )
        with self.engine.loading():
            for name, weight in network.named_weights().items():
                weight.assign(starting_value(name, list(weight.shape), "float32"))
        self._step = TrainStep(self.engine, network, layout, optimizer)
        self._batches, self.updates = job.batches, len(job.batches["rows"])

    def run(self, most: int | None = None) -> dict[str, float]:
        return self._step.run(self._feed(), most or self.updates)

    def _feed(self) -> Iterator[dict[str, np.ndarray]]:
        for index in itertools.count():
            yield {name: x[index : index + 1] for name, x in self._batches.items()}


def check(job: Exported, device: str) -> bool:
    curves = {}
    for each in dict.fromkeys((device, "cpu")):  # asked for first, the CPU would hide the others
        update = Update(job, each, rate=1e-3)
        reports = (update.run(_SEEN) for _ in range(_ROUNDS))
        curves[each] = np.array([report["loss"] / report["weight"] for report in reports])
        print(f"{job.name} on {update.engine.describe()}: {curves[each].round(3)}", flush=True)
    falls = all(curve[-1] < 0.8 * curve[0] for curve in curves.values())
    return falls and np.allclose(curves["cpu"], curves[device], atol=0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", help="all in the folder by default")
    parser.add_argument("--device", default="gpu")
    options = parser.parse_args()
    for job in map(Exported.read, exported.paths(options.folder, options.jobs)):
        if job.name in CHECKS:
            if not check(job, options.device):
                sys.exit("The loss does not fall as it does on the CPU.")
            continue
        for name, config in (("with", {}), ("without", {"attention_probs_dropout_prob": 0.0})):
            update, started = Update(job, options.device, **config), time.perf_counter()
            update.run(1)
            first = time.perf_counter() - started
            print(
                f"{job.name}, {name} attention's dropout: {timed(update)} ms, after a first "
                f"update of {first:.0f} s",
                flush=True,
            )
            del update


if __name__ == "__main__":
    main()

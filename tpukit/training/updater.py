"""Feeds the train step, and finds a smaller layout if its first update runs out of memory."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tpukit.console import say
from tpukit.data import pipeline
from tpukit.data.manifest import Records
from tpukit.engines.base import Engine
from tpukit.errors import OutOfMemoryError
from tpukit.planner import report, speed
from tpukit.planner.search import Candidate, Planner
from tpukit.tasks.base import Task
from tpukit.training.out_of_memory import excess_bytes, is_out_of_memory
from tpukit.training.step import TrainStep, assemble


class Updater:
    def __init__(
        self, engine: Engine, task: Task, records: Records, planner: Planner, total_steps: int
    ) -> None:
        self.engine = engine
        self.network, self.optimizer = assemble(
            engine, task.architecture, planner.precision, task.config.maths, total_steps
        )
        self.network.workload = planner.workload  # for callbacks
        self._task, self._records, self._planner = task, records, planner
        self.mfu_per_token = speed.mfu_per_token(
            planner.model, planner.workload, planner.device, planner.precision
        )

    def state(self) -> dict[str, Any]:
        """All that changes in training. Frozen weights are read from the model again."""
        return {
            **{f"weights/{name}": weight for name, weight in self.optimizer.weights.items()},
            **{f"optimizer/{name}": value for name, value in self.optimizer.state().items()},
        }

    def snapshot(self) -> dict[str, np.ndarray]:
        """A copy of `state` for the first host, and nothing for the others, which must call too."""
        arrays = ((name, self.engine.to_host(x)) for name, x in self.state().items())
        return {
            name: np.asarray(x, np.int64 if x.dtype.kind == "i" else None)  # alike on any engine
            for name, x in arrays
            if x is not None
        }

    def start(self, plan: Candidate, load_state: Callable[[], None]) -> None:
        """`load_state` runs again before each retry: a failed update may have spoilt anything."""
        self._plan, self._load_state, self._proven = plan, load_state, False
        with self.engine.loading():
            load_state()
        self.step = TrainStep(self.engine, self.network, plan.layout, self.optimizer)
        self._iterator = iter(self.updates())

    def updates(self) -> Iterable[Any]:
        """The input, from the optimizer's step on."""
        targets = self._task.training_targets(self._records.manifest)
        feed = pipeline.Feed(self._records, self._plan.layout, targets)
        seed, first_step = self.optimizer.maths.seed, int(self.optimizer.iterations.numpy())
        return self.engine.feed(lambda: feed.training(seed, first_step))

    def run(self, updates: int) -> dict[str, float]:
        while True:
            try:
                report = self.step.run(self._iterator, updates)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                excess = excess_bytes(error)
            else:
                self._proven = True
                return report
            self._step_down(excess)

    def _step_down(self, excess: float | None) -> None:
        failed = report.describe_layout(self._plan)
        if self._proven:
            raise OutOfMemoryError(
                f"The device ran out of memory after training had begun, with {failed}. Run the "
                "same command with a smaller --micro_batch_size: it resumes, with the same result."
            )
        smaller = self._planner.step_down(self._plan, excess)
        if smaller is None:
            raise OutOfMemoryError(report.nothing_fits(self._planner, self._plan, excess))
        say(
            f"Out of memory with {failed}. Going on with {report.describe_layout(smaller)}. "
            "The batch size and the result stay the same."
        )
        self.start(smaller, self._load_state)

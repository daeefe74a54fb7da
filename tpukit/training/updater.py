"""Feeds the train step, and finds a smaller layout if its first update runs out of memory."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpukit.console import say
from tpukit.data import pipeline
from tpukit.data.manifest import Records
from tpukit.devices.runtime import Runtime
from tpukit.errors import OutOfMemoryError
from tpukit.models.network import Network
from tpukit.planner import report, speed
from tpukit.planner.search import Candidate, Planner
from tpukit.tasks.base import Task
from tpukit.training.optimizer import AdamW
from tpukit.training.out_of_memory import excess_bytes, is_out_of_memory
from tpukit.training.step import TrainStep


class Updater:
    def __init__(
        self,
        runtime: Runtime,
        network: Network,
        optimizer: AdamW,
        task: Task,
        records: Records,
        planner: Planner,
    ) -> None:
        self.runtime, self.network, self.optimizer = runtime, network, optimizer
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

    def start(self, plan: Candidate, load_state: Callable[[], None]) -> None:
        """`load_state` runs again before each retry: a failed update may have spoilt anything."""
        self._plan, self._load_state, self._proven = plan, load_state, False
        load_state()
        layout, seed = plan.layout, self.optimizer.maths.seed
        feed = pipeline.Feed(self._records, layout, self._task.targets(self._records.manifest))
        first_step = int(self.optimizer.iterations.numpy())
        updates = pipeline.distribute(
            self.runtime.strategy, lambda: feed.training(seed, first_step)
        )
        self._iterator = iter(updates)
        self._step = TrainStep(self.runtime, self.network, self._task, layout, self.optimizer, seed)

    def run(self, updates: int) -> dict[str, float]:
        while True:
            try:
                result = self._step.run(self._iterator, tf.constant(updates))
                values = {name: float(value) for name, value in result.items()}
            except tf.errors.OpError as error:
                if not is_out_of_memory(error):
                    raise
                excess = excess_bytes(error)
            else:
                self._proven = True
                return values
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

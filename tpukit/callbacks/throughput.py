"""Logs how fast training goes."""

import collections
import time
from typing import Any

from tpukit.callbacks.base import Callback, Logs
from tpukit.devices import table
from tpukit.engines.tensorflow.connect import accelerator_of
from tpukit.errors import UsageError
from tpukit.keras_fit.legacy.hugging_face import averages_over_tokens
from tpukit.models.architecture import Architecture
from tpukit.models.families import FAMILIES
from tpukit.models.heads import HEADS, Tagger
from tpukit.models.spec import ModelSpec
from tpukit.planner import speed
from tpukit.planner.workload import Workload


class Throughput(Callback):
    """Adds `examples_per_second` to each epoch's logs and, where known, `tokens_per_second` and
    `mfu`. Validation is left out, and so is the first step, which compiles.

    Args:
        batch_size: Needed only where Keras does not count the examples.
        sequence_length: The tokens in an example. `tpukit.train` counts them by itself.
        accelerator: A name such as "v3-8", for the peak that `mfu` is a share of.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        accelerator: str | None = None,
    ) -> None:
        super().__init__()
        self.batch_size, self.sequence_length = batch_size, sequence_length
        self._accelerator = table.lookup(accelerator) if accelerator else None
        self._started: float | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        counted = "train_step" in vars(self.model) or not averages_over_tokens(self.model)
        if not (counted or self.batch_size):
            raise UsageError("Keras does not count this model's examples. Pass batch_size.")
        self._compiled = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._steps, self._counted = 0, 0.0
        self._started = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._steps = batch + 1
        if self.in_trainer and logs:
            self._sums["examples"] += logs["examples"]
            self._sums["tokens"] += logs["tokens"]
        if not self._compiled:
            self._compiled = True
            self._pause()
            self._first, self._sums = self._sums, collections.defaultdict(float)
            self._started = time.perf_counter()

    def on_test_begin(self, logs: Logs = None) -> None:
        self._pause()

    def on_test_end(self, logs: Logs = None) -> None:
        if self.in_trainer:  # it may evaluate in the middle of an epoch
            self._started = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._pause()
        if logs is None or not self._compiled:
            return
        sums = self._sums if self._sums["examples"] else self._first  # an epoch of one step
        logs["examples_per_second"] = sums["examples"] / sums["seconds"]
        if tokens := sums["tokens"] or sums["examples"] * (self.sequence_length or 0):
            logs["tokens_per_second"] = tokens / sums["seconds"]
            if share := self._mfu_per_token(round(tokens / sums["examples"])):
                logs["mfu"] = logs["tokens_per_second"] * share

    def _pause(self) -> None:
        if self._started is None:
            return
        if not self.in_trainer:
            examples = self._examples_in_epoch()  # this waits for the device, so it comes first
            self._sums["examples"] += examples - self._counted
            self._counted = examples
        self._sums["seconds"] += time.perf_counter() - self._started
        self._started = None

    def _examples_in_epoch(self) -> float:
        """Keras weighs each batch's loss by its size, so the mean loss has counted them."""
        means = (metric for metric in self.model.metrics if metric.name == "loss")
        count = next((float(mean.count.numpy()) for mean in means), 0.0)
        return self._steps * self.batch_size if self.batch_size else count

    def _mfu_per_token(self, length: int) -> float | None:
        model = _architecture(self.model)
        if model is None:
            return None
        every_token = model.head.reads != "first"
        workload = Workload({length: 1}, float(every_token), length if every_token else 1)
        if self.in_trainer:
            device, precision = self.model.engine.accelerator, self.model.precision
        else:
            device = accelerator_of(self.model.distribute_strategy)
            precision = self.model.compute_dtype
        device = self._accelerator or device
        return speed.mfu_per_token(model, workload, device, precision)


def _architecture(model: Any) -> Architecture | None:
    """The shape of one of tpukit's models, or of one of transformers' in a family that it knows."""
    if isinstance(own := getattr(model, "architecture", None), Architecture):
        return own
    config = getattr(model, "config", None)
    if config is None or getattr(config, "model_type", None) not in FAMILIES:
        return None
    spec, name = ModelSpec.from_config(config.to_dict()), type(model).__name__
    head = next((each for each in HEADS.values() if name.endswith(each.suffix)), Tagger)
    return Architecture(head.sized(spec, config.num_labels))

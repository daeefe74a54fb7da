"""Logs how fast training goes."""

import collections
import time
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from tpukit.callbacks.base import Callback, Logs
from tpukit.console import say
from tpukit.devices import table
from tpukit.errors import UsageError
from tpukit.planner import speed
from tpukit.planner.workload import Workload

_MASKS = ("attention_mask", "padding_mask", "input_mask")  # transformers', keras-hub's and BERT's


class Throughput(Callback):
    """Adds `examples_per_second` to each epoch's logs and, where known, `tokens_per_second` and
    `mfu`. Padding is left out, and so are validation and the first step, which compiles.

    Args:
        batch_size: Needed only where Keras does not count the examples.
        sequence_length: The tokens in an example. Needed only where the batches have no mask.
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
        self._compiled = False
        if self.in_trainer:
            return
        model, line = self.model, self.line
        if not (line.counts_examples or self.batch_size):
            raise UsageError("Keras does not count this model's examples. Pass batch_size.")
        has_own = hasattr(model, "real_tokens")
        self._tokens = (lambda: model.real_tokens) if has_own else line.tally(real_tokens)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._steps = 0
        self._counted = {} if self.in_trainer else {"examples": 0.0, "tokens": self._tokens()}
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
        if not sums["examples"]:
            say("Throughput needs batch_size, as this model's train_step counts no examples.")
            return
        logs["examples_per_second"] = sums["examples"] / sums["seconds"]
        if tokens := sums["tokens"] or sums["examples"] * (self.sequence_length or 0):
            logs["tokens_per_second"] = tokens / sums["seconds"]
            if share := self._mfu_per_token(round(tokens / sums["examples"])):
                logs["mfu"] = logs["tokens_per_second"] * share

    def _pause(self) -> None:
        if self._started is None:
            return
        if not self.in_trainer:  # counting waits for the device, so it comes first
            counted = {"examples": self._examples_in_epoch(), "tokens": self._tokens()}
            for name, number in counted.items():
                self._sums[name] += number - self._counted[name]
            self._counted = counted
        self._sums["seconds"] += time.perf_counter() - self._started
        self._started = None

    def _examples_in_epoch(self) -> float:
        """Keras weighs each batch's loss by its size, so the mean loss has counted them."""
        means = (metric for metric in self.model.metrics if metric.name == "loss")
        count = next((float(mean.count.numpy()) for mean in means), 0.0)
        return self._steps * self.batch_size if self.batch_size else count

    def _mfu_per_token(self, length: int) -> float | None:
        model, device = self.model, self._accelerator or self.devices.accelerator
        if self.in_trainer:
            return speed.mfu_per_token(model.architecture, model.workload, device, model.precision)
        if (shape := self.line.architecture) is None:
            return None
        scored = float(shape.head.reads != "first")
        if scored and getattr(model, "real_tokens", 0):  # packed, its head reads only the labelled
            scored = model.progress.training.workload.scored_share
        workload = Workload({length: 1}, scored, length if scored else 1)
        return speed.mfu_per_token(shape, workload, device, model.compute_dtype)


def real_tokens(batch: Any) -> Any:
    """Those that the masks of a batch mark, or 0 if it has none."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    named = keras.tree.flatten_with_path(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    masks = (x for path, x in named if path and path[-1] in _MASKS and x is not None)
    return sum(ops.sum(ops.cast(mask, "int32")) for mask in masks)

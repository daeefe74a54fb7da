"""Checks each padded batch on the host, plans for it, and packs it for the step of that plan."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from tpukit.config import Mechanics
from tpukit.engines.base import Engine
from tpukit.keras_fit import caveats, targets, token_checks
from tpukit.keras_fit.packed.batch import Packed, Padded
from tpukit.keras_fit.packed.sample import Sample
from tpukit.keras_fit.packed.scoring import ignores_padding, scoring_of
from tpukit.keras_fit.packed.step import Step
from tpukit.planner.layout import Layout
from tpukit.planner.search import Planner
from tpukit.training import out_of_memory

Program = Callable[..., Any]

_REPLACED = {  # the model's methods whose work a packed step does
    "train": ("call", "train_step", "compute_loss", "compute_metrics"),
    "test": ("call", "test_step", "compute_loss", "compute_metrics"),
    "predict": ("call", "predict_step"),
}


def is_unchanged(model: Any, method: str) -> bool:
    """Whether a script has left alone all that a packed step would pass over."""
    return all(caveats.is_known(getattr(model, name)) for name in _REPLACED[method])


@dataclasses.dataclass
class Progress:
    """What a model knows of the batches that it has been given."""

    training: Sample = dataclasses.field(default_factory=Sample)
    inference: Sample = dataclasses.field(default_factory=Sample)
    real_tokens: int = 0  # in training


class Dispatcher:
    """For one of "train", "test" and "predict". `fetch` brings an array to the host."""

    def __init__(
        self, model: Any, method: str, engine: Engine, step: type[Step], fetch: Callable[[Any], Any]
    ) -> None:
        self._model, self._method, self._engine, self._fetch = model, method, engine, fetch
        self._layout = functools.cache(self._plan)
        shared: dict[str, Any] = {}
        self._program = functools.cache(lambda x: step(model, engine, x, shared).program(method))
        layers = model._flatten_layers()
        self._adds_losses = any(layer.activity_regularizer for layer in layers)

    def prepare(self, data: Any) -> tuple[Program, Packed] | None:
        """None for a batch that only Keras's own step, with the padding, would get right."""
        model, batch, progress = self._model, self._read(data), self._model.progress
        if self._method == "train":
            progress.real_tokens += int(batch.mask.sum())
        if not self._can_pack(batch):
            return None
        if self._method == "train":
            sample = progress.training = progress.training.having(batch)
        else:
            sample = progress.inference = progress.inference.having(batch)
        size = sample.examples
        if not self._engine.accelerator.op_by_op:  # each shape is compiled, and computed in full
            sample, size = sample.narrowed(batch.ids.shape[1]), len(batch.ids)
            by_token = self._method != "predict" and batch.head.reads != "first"
            if by_token and ignores_padding(model, batch):
                batch = batch.widened(sample.longest)
        layout = self._layout(sample, size, model.micro_batch_size, model.recompute_policy)
        explained = out_of_memory.explaining(functools.partial(_too_large, layout))
        return explained(self._program(layout)), batch.packed(layout)

    def _read(self, data: Any) -> Padded:
        head = self._model.architecture.head
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        y, weight = (
            (None, None) if self._method == "predict" else (targets.find(head, x, y), weight)
        )
        x, y, weight = keras.tree.map_structure(self._fetch, (token_checks.named(x), y, weight))
        tokens = token_checks.tokens_of(x)
        token_checks.check(tokens, head.spec)
        return Padded(head, *tokens, y, weight)

    def _can_pack(self, batch: Padded) -> bool:
        model = self._model
        is_eager = model.run_eagerly or (
            self._engine.accelerator.always_compiled and not model.jit_compile
        )
        if is_eager or self._adds_losses or not (batch.ids.size and batch.keeps_positions):
            return False
        if self._method == "predict":  # a language model's answer is all of its logits
            return not batch.head.scores_words
        has_work = self._method == "test" or model.network.trained_weights()
        return bool(has_work) and batch.y is not None and scoring_of(model).suits(model, batch)

    def _plan(self, sample: Sample, size: int, rows: int | None, recompute: str) -> Layout:
        model, trains = self._model, self._method == "train"
        mechanics = Mechanics(
            precision=model.network.precision,
            micro_batch_size=rows or "auto",
            recompute=recompute if trains else "none",
            shard_optimizer="false",
        )
        device = self._engine.accelerator
        planner = Planner(model.architecture, sample.workload, device, size, mechanics)
        return dataclasses.replace(planner.choose().layout, brief=not trains)


def _too_large(layout: Layout) -> str:
    return (
        f"The device ran out of memory with passes of {layout.micro_batch_size} rows. Ask for "
        "fewer with tpukit.accumulate(model, rows), or call tpukit.recompute(model). The result "
        "stays the same."
    )

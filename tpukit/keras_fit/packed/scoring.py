"""Gives the outputs of passes to Keras's loss and metrics.

Each pass writes its outputs into a table with the shape of the whole batch. Keras scores that table
against the batch's own labels and weights, so whatever a loss divides by is the whole batch's, and
no metric sees an empty slot. A loss that scores each example by itself needs only one pass's lines
to give that pass's gradient.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.losses import loss as keras_loss

from tpukit.keras_fit import caveats, targets
from tpukit.keras_fit.packed.batch import Packed, Padded
from tpukit.keras_fit.patching import replaced
from tpukit.models import padded
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import IGNORED

_SPARSE = keras.losses.SparseCategoricalCrossentropy
_OVER_THE_BATCH = ("circle", "dice", "tversky")  # those of Keras's losses that join examples


@dataclasses.dataclass(frozen=True)
class Logits:
    """The table holds the logits."""

    model: Any
    batch: Packed

    @staticmethod
    def suits(model: Any, batch: Padded) -> bool:
        return True

    @property
    def is_by_example(self) -> bool:
        """Whether each example is known to add its own part to the loss, whatever the others do."""

        def is_own(loss: Any) -> bool:
            code = getattr(loss, "fn", type(loss))
            is_keras = caveats.is_known(type(loss)) and caveats.is_known(code)
            return is_keras and code.__name__ not in _OVER_THE_BATCH

        return all(is_own(term.loss) for term in self.model._compile_loss._flat_losses)

    def blank(self) -> Tensors:
        """The totals of no pass."""
        return {"table": ops.zeros((self._lines, self.model.architecture.head.outputs), "float32")}

    def totals(self, logits: Tensor, rows: Tensors) -> Tensors:
        return {"table": self._table(logits, rows)}

    def outputs(self, table: Tensor) -> Any:
        """As a call of the model gives them."""
        real = self.batch.real
        logits = ops.reshape(table[1:], (*ops.shape(real), table.shape[-1]))
        return padded.outputs_of(self.model.architecture, logits, real)

    def loss(self, table: Tensor, regularised: bool = False) -> Tensor:
        """What is descended. Nothing is logged."""
        compiled = self.model._compile_loss
        with contextlib.ExitStack() as stack:
            for mean in compiled.metrics:
                stack.enter_context(replaced(mean, update_state=lambda *_, **__: None))
            with _as_one_device(), self._scored(table) as scored:
                loss = self._regularised(*scored) if regularised else compiled(*scored)
        return ops.sum(loss)

    def log(self, totals: Tensors) -> None:
        """Updates the running loss and the metrics, with the whole batch."""
        with _as_one_device(), self._scored(totals["table"]) as scored:
            loss = self._regularised(*scored)
        self.model._loss_tracker.update_state(loss, ops.shape(self.batch.real)[0])
        if self.model._compile_metrics is not None:
            self._update_metrics(totals)

    def _regularised(self, y: Any, outputs: Any, weight: Any) -> Tensor:
        return keras.Model.compute_loss(self.model, None, y, outputs, weight)

    def _update_metrics(self, totals: Tensors) -> None:
        head, batch = self.model.architecture.head, self.batch
        pair = targets.for_metrics(head, batch.y, self.outputs(totals["table"]), batch.real)
        with targets.maskable(metrics := self.model._compile_metrics, *pair):
            metrics.update_state(*pair, batch.weight)

    @contextlib.contextmanager
    def _scored(self, table: Tensor) -> Iterator[tuple[Any, Any, Any]]:
        """The arguments of the compiled loss."""
        head, batch = self.model.architecture.head, self.batch
        yield *targets.for_loss(head, batch.y, self.outputs(table)), batch.weight

    @property
    def _lines(self) -> Tensor | int:
        examples, places = ops.shape(self.batch.real)
        return examples * places + 1

    def _table(self, entries: Tensor, rows: Tensors) -> Tensor:
        entries = ops.reshape(entries, (-1, entries.shape[-1]))
        return ops.segment_sum(entries, ops.reshape(rows["labels"], (-1,)), self._lines)


class TokenLosses(Logits):
    """A language model's logits are too many to hold, so the table has each token's loss.

    The metrics get each pass's labelled tokens, and their states are added up, as over replicas.
    """

    @staticmethod
    def suits(model: Any, batch: Padded) -> bool:
        """Whether the loss is the sparse cross-entropy, and counts only tokens that have a slot."""
        loss, *others = (term.loss for term in model._compile_loss._flat_losses)
        if others or type(loss) is not _SPARSE:
            return False
        weight = np.ones(len(batch.ids)) if batch.weight is None else batch.weight
        if np.shape(batch.y) != batch.ids.shape or not isinstance(weight, np.ndarray):
            return False
        counted = (batch.y != _ignored(loss)) & (weight.reshape(len(weight), -1) != 0)
        return not (counted & ~batch.scored).any()

    def blank(self) -> Tensors:
        states = {name: ops.zeros(x.shape, "float32") for name, x in self._states.items()}
        return {"table": ops.zeros((self._lines, 1), "float32"), **states}

    def totals(self, logits: Tensor, rows: Tensors) -> Tensors:
        used, y = rows["labels"] > 0, self._of_slots(self.batch.y, rows)
        totals = {"table": self._table(self._own_loss.call(y, logits)[..., None], rows)}
        if states := self._states:
            weight = self.batch.weight
            weight = None if weight is None else self._of_slots(weight, rows)
            head, logits = self.model.architecture.head, ops.stop_gradient(logits)
            y = ops.where(used, y, _ignored(self._own_loss) or 0)  # as the script would pad
            pair = targets.for_metrics(head, y, logits, used)
            zeros = [ops.zeros(x.shape, x.dtype) for x in states.values()]
            with targets.maskable(metrics := self.model._compile_metrics, *pair):
                found = metrics.stateless_update_state(zeros, *pair, weight)
            for name, x in zip(states, found, strict=True):  # a mean over no token may be NaN
                totals[name] = ops.where(ops.any(used), ops.cast(x, "float32"), 0.0)
        return totals

    def _update_metrics(self, totals: Tensors) -> None:
        for name, state in self._states.items():
            state.assign_add(ops.cast(totals[name], state.dtype))

    @contextlib.contextmanager
    def _scored(self, table: Tensor) -> Iterator[tuple[Any, Any, Any]]:
        """The loss is left only its masking, weighing and reducing."""
        loss, ignored = self._own_loss, _ignored(self._own_loss)

        def call(y: Tensor, losses: Tensor) -> Tensor:
            return losses if ignored is None else targets.masked(losses, ops.not_equal(y, ignored))

        with replaced(loss, call=call):
            yield self.batch.y, self.outputs(table)[..., 0], self.batch.weight

    @property
    def _own_loss(self) -> Any:
        return self.model._compile_loss._flat_losses[0].loss

    @property
    def _states(self) -> dict[str, Any]:
        variables = getattr(self.model._compile_metrics, "variables", ())
        return {f"metric {index}": x for index, x in enumerate(variables)}

    def _of_slots(self, values: Tensor, rows: Tensors) -> Tensor:
        """Given a value for each example or for each token, that of each slot, or else 0."""
        shape = ops.shape(self.batch.real)
        values = ops.broadcast_to(ops.reshape(values, (shape[0], -1)), shape)
        return ops.take(ops.pad(ops.reshape(values, (-1,)), ((1, 0),)), rows["labels"], axis=0)


def scoring_of(model: Any) -> type[Logits]:
    return TokenLosses if model.architecture.head.scores_words else Logits


def ignores_padding(model: Any, batch: Padded) -> bool:
    """Whether the loss would be the same with more of it, labelled as ignored."""
    settings = [
        term.loss.get_config() if type(term.loss) is _SPARSE else None
        for term in model._compile_loss._flat_losses
    ]
    if batch.head.reads == "all":
        return all(x and x["from_logits"] and not x.get("label_smoothing") for x in settings)
    are_by_token = all(x is None or np.shape(x) == batch.ids.shape for x in (batch.y, batch.weight))
    return are_by_token and all(x and x["ignore_class"] == IGNORED for x in settings)


def _as_one_device() -> contextlib.AbstractContextManager[None]:
    """Under a strategy, Keras takes a loss for one replica's share, and this is the whole."""
    names = "scale_loss_for_distribution", "unscale_loss_for_distribution"
    return replaced(keras_loss, **dict.fromkeys(names, lambda loss: loss))


def _ignored(loss: Any) -> int | None:
    return loss.get_config()["ignore_class"]

"""What `fit`, `evaluate` and `predict` do with a packed batch, on either backend."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from tpukit.engines.base import Builder, Engine, Sums
from tpukit.keras_fit.lines import line_of
from tpukit.keras_fit.packed.batch import Packed
from tpukit.keras_fit.packed.scoring import Logits, scoring_of
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors
from tpukit.planner.layout import Layout, Stage
from tpukit.training.passes import Passes, logits_of


@dataclasses.dataclass(frozen=True, eq=False)
class Step(abc.ABC):
    """Every replica has the labels of the whole batch, and in the end its outputs too."""

    model: Any
    engine: Engine
    layout: Layout
    shared: dict[str, Any]  # what its model's steps in other layouts need not compile again

    @functools.cached_property
    def builder(self) -> Builder:
        return self.engine.builder(self.model.architecture.spec, self.layout)

    def train(self, batch: Packed) -> Tensors:
        model, scoring = self.model, scoring_of(self.model)(self.model, batch)
        seed, scale = model.seeds.next(), model.optimizer.scale_loss(ops.ones((), "float32"))
        objective = self._objective(scoring, seed)

        def forward(rows: Tensors, mode: Mode) -> tuple[Tensor, Tensors]:
            totals = scoring.totals(logits_of(model.network, rows, mode), rows)
            return objective(totals["table"]), totals

        def one_pass(passes: Passes, stage: Stage, index: Tensor) -> Sums:
            _, totals, backward = passes.start(forward, stage, index)
            return backward(scale), totals

        def all_passes(passes: Passes) -> Sums:
            return passes.gradient_sums(functools.partial(one_pass, passes), scoring.blank())

        trained = list(model.network.trained_weights().values())
        sums, totals = self._summed(all_passes, batch, seed, trained)
        direct = self._direct_gradients(scoring, totals["table"], scale)
        with self.logging():
            scoring.log(totals)
        by_weight = dict(zip(map(id, trained), sums, strict=True))
        weights = model.trainable_variables
        self.apply(list(map(_add, (by_weight.get(id(x)) for x in weights), direct)), weights)
        return model.get_metrics_result()

    def test(self, batch: Packed) -> Tensors:
        scoring = scoring_of(self.model)(self.model, batch)
        totals = self._forwards(scoring)
        with self.logging():
            scoring.log(totals)
        return self.model.get_metrics_result()

    def predict(self, batch: Packed) -> Any:
        scoring = Logits(self.model, batch)
        return scoring.outputs(self._forwards(scoring)["table"])

    @abc.abstractmethod
    def program(self, method: str) -> Callable[..., Any]:
        """One of the three above, compiled, for a batch on the host."""

    def apply(self, gradients: Sequence[Tensor | None], weights: Sequence[Any]) -> None:
        """Has the optimizer make an update. The gradients are already those of all replicas."""
        line_of(self.model).apply_summed(gradients, weights)  # type: ignore[attr-defined]

    def compiled(self, passes: Callable[[], Sums]) -> Callable[[], Sums]:
        return passes

    def logging(self) -> contextlib.AbstractContextManager[Any]:
        """What is added to the metrics within this counts once."""
        return contextlib.nullcontext()

    def _objective(self, scoring: Logits, seed: Tensor) -> Callable[[Tensor], Tensor]:
        """Given the table of one pass, something with the whole loss's gradient for that pass.

        For a loss that may compare examples, all passes first run forwards with the same dropout.
        """
        if scoring.is_by_example:
            return scoring.loss
        _, slopes = self.builder.gradient(scoring.loss, self._forwards(scoring, seed)["table"])
        return lambda table: ops.sum(table * slopes)

    def _direct_gradients(self, scoring: Logits, table: Tensor, scale: Tensor) -> list[Any]:
        """Those of the regularisers, and of a loss that reads weights by itself."""
        *_, backward = self.builder.pullback(
            lambda _: (scoring.loss(table, regularised=True), {}),
            *(self.model.trainable_variables, {}),
        )
        return backward(scale)

    def _forwards(self, scoring: Logits, seed: Tensor | None = None) -> Tensors:
        """Without a seed, there is no dropout."""

        def one_pass(rows: Tensors, mode: Mode) -> Tensors:
            mode = Mode(mode.compiler, None if seed is None else mode.seed, copies=mode.copies)
            return scoring.totals(logits_of(self.model.network, rows, mode), rows)

        def all_passes(passes: Passes) -> Sums:
            return [], passes.sums(one_pass, scoring.blank())

        place = ops.zeros((2,), "int32") if seed is None else seed
        return self._summed(all_passes, scoring.batch, place, ())[1]

    def _summed(
        self, function: Callable[[Passes], Sums], batch: Packed, seed: Tensor, weights: Sequence
    ) -> Sums:
        def on_replica(rows: Tensors, replica: Tensor) -> Sums:
            place = seed[0], seed[1], replica
            passes = Passes(self.builder, self.model.network, self.layout, rows, place, 1.0)
            return self.compiled(lambda: function(passes.with_copies()))()

        return self.builder.summed(on_replica, batch.rows, weights)


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else b if a is None else a + ops.convert_to_tensor(b)

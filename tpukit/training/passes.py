"""One replica's passes over its packed rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from tpukit.engines import base, reports
from tpukit.engines.base import Backward, Builder, Copies, Sums
from tpukit.models import noise
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.ops import Tensor, Tensors
from tpukit.planner.layout import Layout, Stage, of_tier

Forward = Callable[[Tensors, Mode], tuple[Tensor, Tensors]]
"""Given the rows of a pass, what to take the gradient of, and the totals to report."""

Started = tuple[Tensor, Tensors, Backward]

_NO_TOTALS = dict.fromkeys(reports.TOTALS, 0.0)


def logits_of(network: Network, rows: Tensors, mode: Mode) -> Tensor:
    inputs = {name: x for name, x in rows.items() if name != "labels"}
    if network.architecture.head.reads == "all":  # the slots are the row itself
        del inputs["picks"]
    return network(inputs, mode=mode)


def forward(
    network: Network, rows: Tensors, mode: Mode, emphasis: Any = 1.0
) -> tuple[Tensor, Tensors]:
    """The logits, and sums over these rows. The loss is a sum, so passes simply add up."""
    logits = logits_of(network, rows, mode)
    losses, weights = network.architecture.head.loss(logits, rows)
    weights *= emphasis * ops.cast(rows["slot_examples"] > 0, "float32")
    real = ops.cast(rows["example_ids"] > 0, "float32")
    return logits, {
        "loss": ops.sum(losses * weights),
        "weight": ops.sum(weights),
        "examples": ops.sum(real * ops.cast(rows["position_ids"] == 0, "float32")),
        "tokens": ops.sum(real),
        "computed_tokens": ops.cast(mode.compiler.computed(real), "float32"),
    }


@dataclasses.dataclass(frozen=True)
class Passes:
    """Attributes:
    place: The run's seed, the step and the replica, from which dropout follows.
    scale: What each loss is multiplied by before its gradient is taken.
    """

    builder: Builder
    network: Network
    layout: Layout
    packed: Tensors
    place: Sequence[Tensor]
    scale: Tensor
    copies: Copies = dataclasses.field(default_factory=dict)

    def start(self, function: Forward, stage: Stage, index: Tensor) -> Started:
        """The forward half of one pass."""
        rows, mode = self.one(stage, index)
        return self.builder.pullback(
            lambda own: function(rows, dataclasses.replace(mode, copies=own)),
            *(self._weights, self.copies),
        )

    def gradient_sums(
        self, one_pass: Callable[[Stage, Tensor], Sums], zeros: Tensors = _NO_TOTALS
    ) -> Sums:
        return self.builder.accumulate(self._reaching(one_pass), self._weights, zeros)

    def sums(self, function: Callable[[Tensors, Mode], Tensors], zeros: Tensors) -> Tensors:
        """The totals of passes that only go forwards."""
        stages = self._reaching(lambda stage, index: ([], function(*self.one(stage, index))))
        return self.builder.accumulate(stages, (), zeros)[1]

    def with_copies(self) -> "Passes":
        """Casts the matrices, if the passes are to share them in 16 bits."""
        matrices = self.network.matrices() if self.layout.casts_once else ()
        copies = {id(each): ops.cast(each.value, self.layout.precision) for each in matrices}
        return dataclasses.replace(self, copies=copies)

    def one(self, stage: Stage, index: Tensor) -> tuple[Tensors, Mode]:
        packed, start = of_tier(self.packed, stage.tier), stage.start + index * stage.size
        in_passes = {
            name: ops.reshape(x[stage.start : stage.end], (stage.passes, stage.size, *x.shape[1:]))
            for name, x in packed.items()
            if len(x.shape) > 1
        }
        rows = {name: ops.take(x, index, axis=0) for name, x in in_passes.items()}
        first = start + self.layout.max_rows if stage.tier else start
        seed = noise.seed_of(*self.place, first)  # type: ignore[call-arg]
        policy = self.layout.tiers[stage.tier].recompute
        mode = Mode(self.builder.compiler, seed, policy, self.copies)
        return self.builder.in_use(rows, packed["rows"] - start), mode

    def reached(self, stage: Stage) -> Tensor | int:
        if (
            stage == self.layout.stages[0] and stage.passes == 1
        ):  # it always runs, so it needs no loop
            return 1
        left = self.packed[f"{stage.tier}rows"] - stage.start
        return ops.minimum((left + stage.size - 1) // stage.size, stage.passes)

    def _reaching(self, one_pass: Callable[[Stage, Tensor], Sums]) -> list[base.Passes]:
        return [(functools.partial(one_pass, x), self.reached(x)) for x in self.layout.stages]

    @property
    def _weights(self) -> list[Any]:
        return list(self.network.trained_weights().values())

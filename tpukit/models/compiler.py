"""What an engine may change about how a model is computed. None of it changes the result."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from tpukit.models import ops
from tpukit.models.ops import Tensor

Function = Callable[..., Any]


class Places:
    """The tokens or the slots of some rows. `examples` is [rows, places], and 0 where unused.

    Only attention needs rows, so an engine may show the rest of a block just the used places.
    `score_lines` are dropout's words for attention's scores, and `lines` those for a dense layer.
    """

    def __init__(self, examples: Tensor, score_lines: Tensor | None) -> None:
        self.examples, self.score_lines = examples, score_lines
        self.lines = None if score_lines is None else self.squeeze(score_lines[:, 0])

    def squeeze(self, x: Tensor) -> Tensor:
        """[rows, places, ...] to the form in which the dense layers take it."""
        return x

    def spread(self, x: Tensor) -> Tensor:
        """The reverse of `squeeze`. Unused places hold values that mean nothing."""
        return x


class Compiler(abc.ABC):
    """Left as it is, this runs every kernel just as it is written."""

    parts = 1  # into which `reductions` folds an axis
    compact = False  # whether padding is skipped, at the price of shapes that follow the data
    loops = True  # whether attention may go through a row of unknown length in blocks
    fused_attention: Function | None = None
    """`(query, key, value, visible, scale)` to attention's output, or to None if it cannot."""

    def run(self, kernel: Function, *inputs: Tensor | None, **constants: Any) -> Any:
        """Runs a kernel whose gradient needs none of its values, or is written elsewhere."""
        return kernel(*inputs, **constants)

    def apply(self, kernel: Function, *inputs: Tensor | None, **constants: Any) -> Any:
        """Runs a kernel so that its backward pass keeps its inputs, and none of its float32."""
        return self.run(kernel, *inputs, **constants)

    def pin(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Has these stored as they are, and not whatever they were computed from."""
        return tensors

    @abc.abstractmethod
    def after(self, gradient: Tensor, *inputs: Tensor | None) -> Sequence[Tensor]:
        """`inputs`, in a form that cannot be worked on until `gradient` is known."""

    @abc.abstractmethod
    def recomputed(self, function: Function, x: Tensor) -> Tensor:
        """`function(x)`, run a second time in the backward pass in place of being stored."""

    @abc.abstractmethod
    def scan(self, step: Function, state: Any, like: Tensor) -> tuple[Any, Tensor]:
        """The last state, and a tensor `like` this one, from `state, row = step(state, index)`.

        It is never differentiated, and has one step in memory at a time.
        """

    def places(self, examples: Tensor, score_lines: Tensor | None, slots: bool) -> Places:
        return Places(examples, score_lines)

    def computed(self, examples: Tensor) -> Tensor:
        """How many of these tokens the dense layers compute."""
        return ops.size(examples)

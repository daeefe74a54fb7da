"""The settings of one pass through a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tpukit.models import noise, ops
from tpukit.models.compiler import Compiler, Function, Places
from tpukit.models.ops import Tensor

if TYPE_CHECKING:
    from tpukit.models.spec import ModelSpec

_SITES = 3  # that drop in one part of the model: the embeddings, a block or the head


@dataclasses.dataclass(frozen=True)
class Mode:
    """How one pass is computed. With the same seed, every mode gives the same result.

    Attributes:
        seed: Two integers that fix every dropout mask. None: no dropout.
        copies: Matrices that are already in the compute dtype, by the `id` of their variable.
    """

    compiler: Compiler
    seed: Tensor | None = None
    recompute: str = "none"
    copies: Mapping[int, Tensor] = dataclasses.field(default_factory=dict)
    _lines: Tensor | None = None
    _columns: Sequence[Tensor] = ()

    def drawn_for(self, ids: Tensor, spec: ModelSpec) -> Mode:
        """This mode with dropout's words for a pass over the rows `ids`."""
        if self.seed is None:
            return self
        (rows, length), sites = ops.shape(ids), _SITES * (spec.layers + 2)
        lines = noise.words(self.seed, sites, rows * spec.heads, length)
        widths = spec.hidden_size, spec.embedding_size, spec.intermediate_size
        columns = noise.words(self.seed, 0, sites, max(*widths, ids.shape[1] or spec.max_length))
        lines, columns = self.compiler.pin(ops.reshape(lines, (rows, spec.heads, length)), columns)
        return dataclasses.replace(self, _lines=lines, _columns=ops.unstack(columns))

    def lines(self, places: Tensor) -> Tensor | None:
        """Dropout's words, [rows, heads, places], for a tensor that starts with [rows, places]."""
        return None if self._lines is None else self._lines[:, :, : ops.shape(places)[1]]

    def table_lines(self, entries: int) -> Tensor | None:
        """Dropout's words, [1, entries], for a table that all rows share."""
        return None if self.seed is None else noise.words(self.seed, -1, 1, entries)

    def columns(self, part: int) -> Sequence[Tensor | None]:
        """Dropout's words for each of the three sites that a part of the model may have."""
        return self._columns[_SITES * part : _SITES * (part + 1)] or [None] * _SITES

    def places(self, examples: Tensor, slots: bool = False) -> Places:
        return self.compiler.places(examples, self.lines(examples), slots)

    def matrix(self, variable: Any) -> Any:
        return self.copies.get(id(variable), variable)

    def run(self, kernel: Function, *inputs: Any, **constants: Any) -> Any:
        """`Compiler.run`, for inputs that may be variables."""
        return self.compiler.run(kernel, *_tensors(inputs), **constants)

    def apply(self, kernel: Function, *inputs: Any, **constants: Any) -> Any:
        """`Compiler.apply`, for inputs that may be variables."""
        return self.compiler.apply(kernel, *_tensors(inputs), **constants)


def _tensors(inputs: Sequence[Any]) -> list[Tensor | None]:
    return [None if x is None else ops.convert_to_tensor(x) for x in inputs]

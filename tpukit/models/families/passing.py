"""What all the blocks share in one pass over some rows, and the steps that all families take."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tpukit.models import attention, kernels, layers, ops
from tpukit.models.compiler import Places
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor

if TYPE_CHECKING:
    from tpukit.models.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Pass:
    spec: ModelSpec
    precision: str
    mode: Mode
    tokens: Places
    embeddings: Any  # their layers, for a table that the blocks share
    fixed: Any = None  # from `Family.fixed`

    def norm_embeddings(self, norm: Any, x: Tensor, dtype: str) -> Tensor:
        return self.mode.apply(
            kernels.norm_and_drop,
            *(x, norm.gamma, layers.bias(norm), self.tokens.lines, self.mode.columns(part=0)[0]),
            epsilon=self.spec.norm_epsilon,
            rate=self.spec.dropout,
            dtype=dtype,
        )

    def at(self, askers: Places, picks: Tensor | None, x: Tensor) -> Tensor:
        """The tokens' `x` at the slots that have these `picks`, or without any, all of it."""
        return x if picks is None else askers.squeeze(layers.pick(self.tokens.spread(x), picks))

    def heads(
        self, qkv: Any, x: Tensor, asking: Tensor, askers: Places, angles: Sequence[Any] = ()
    ) -> list[Tensor]:
        """The queries of `asking`, which is `x` at `askers`, and the keys and values of `x`.

        `angles` turn the keys by their first pair of cosines and sines, and slots by their last.
        """
        mode, width, bias = self.mode, self.spec.hidden_size, layers.bias(qkv)
        shape = {"heads": self.spec.heads, "size": width // self.spec.heads}

        def split(x: Tensor, bias: Tensor | None) -> list[Tensor]:
            if bias is None:  # a bare transposition, which a CPU's XLA only makes slower
                return kernels.split_heads(x, None, **shape)
            return mode.run(kernels.split_heads, x, bias, **shape)

        if askers is self.tokens:
            query, key, value = split(askers.spread(layers.linear(qkv, x, mode)), bias)
        else:
            queries, others = layers.linear_in_parts(qkv, [asking, x], width, mode)
            first, rest = (None, None) if bias is None else ops.split(bias, [width])
            (query,) = split(askers.spread(queries), first)
            key, value = split(self.tokens.spread(others), rest)
        if angles:
            query = mode.run(kernels.rotate, query, *angles[0 if askers is self.tokens else -1])
            key = mode.run(kernels.rotate, key, *angles[0])
        return [query, key, value]

    def attend(
        self,
        heads: Sequence[Tensor],
        askers: Places,
        columns: Tensor | None,
        picks: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """The results of all heads side by side, as the dense layers take them."""
        spec, examples = self.spec, (askers.examples, self.tokens.examples)
        (query, key, value), words = heads, (askers.score_lines, columns)
        context = attention.attend(
            *(query, key, value, examples, words, spec.attention_dropout, self.mode),
            picks=None if picks is None else ops.cast(picks, "int32"),
            longest=spec.max_length if self.mode.compiler.loops else 0,
            **options,
        )
        return askers.squeeze(ops.reshape(context, (*ops.shape(context)[:2], spec.hidden_size)))

"""Attention over all scores at once, with a backward pass written to move few bytes.

On long rows the time goes into sweeps over the scores. So one tensor of weights is stored, in the
compute dtype, and the matmuls read it as it is: a dropped weight is kept there, negated and scaled
down until it vanishes in any sum. And the sum that the softmax's gradient takes over each line of
scores comes from the much smaller output instead (Dao et al. 2022, "FlashAttention").
"""

import dataclasses
from typing import NamedTuple

from tpukit.models import ops
from tpukit.models.compiler import Function
from tpukit.models.kernels import biased, wide
from tpukit.models.mode import Mode
from tpukit.models.noise import kept
from tpukit.models.ops import Tensor
from tpukit.models.reductions import softmax

_FAINT = 2.0**-40  # float16 has no room for it, and pays for a sweep that zeroes dropped weights


class Sight(NamedTuple):
    """Which keys each query sees, and which of those dropout takes."""

    query_examples: Tensor
    key_examples: Tensor
    places: Tensor | None  # of the queries among the keys, if there is a window
    lines: Tensor | None
    columns: Tensor | None

    def of_keys(self, start: Tensor, end: Tensor) -> "Sight":
        return self._replace(
            key_examples=self.key_examples[:, start:end],
            places=None if self.places is None else self.places - start,
            columns=None if self.columns is None else self.columns[start:],
        )


@dataclasses.dataclass(frozen=True)
class Scores:
    mode: Mode
    scale: float
    rate: float
    window: int | None
    see_themselves: bool  # whether every query is a key too, so that none is left without one

    def fused(self, query: Tensor, key: Tensor, value: Tensor, sight: Sight) -> Tensor | None:
        """The output by an engine's own kernel, if it has one for this."""
        kernel = self.mode.compiler.fused_attention
        if kernel is None or self.rate or not self.see_themselves:
            return None
        return kernel(query, key, value, visible(sight, self.window), self.scale)

    def whole(
        self, query: Tensor, key: Tensor, value: Tensor, sight: Sight, *biases: Tensor
    ) -> Tensor:
        compiler = self.mode.compiler
        # A bias for each row would take as much room as the weights that it is to give again.
        again = self.mode.recompute == "attention" and all(x.shape[0] == 1 for x in biases)

        def run(
            sight: Sight, query: Tensor, key: Tensor, value: Tensor, *biases: Tensor
        ) -> tuple[Tensor, Function]:
            query, key, value = compiler.pin(query, key, value)
            stored = self.weigh(query, key, sight, *biases)
            output = swap(self.mix(stored, value))

            def backward(upstream: Tensor) -> tuple[Tensor, ...]:
                if again:
                    asking, asked, *late = compiler.after(upstream, query, key, *biases)
                    signed = self.weigh(
                        asking, asked, Sight(*compiler.after(upstream, *sight)), *late
                    )
                else:  # or work on `stored` might be done early, and its result stored as well
                    signed, upstream = compiler.pin(stored, upstream)
                for_scores, *found = self.gradients(signed, query, key, value, output, upstream)
                return *found, *(self._for_bias(for_scores, each) for each in biases)

            return output, backward

        return with_gradient(run, sight, query, key, value, *biases)

    def weigh(self, query: Tensor, key: Tensor, sight: Sight, bias: Tensor | None = None) -> Tensor:
        compiler, scores = self.mode.compiler, ops.einsum("rhqd,rhkd->rhqk", query, key)
        constants = {**self._constants(query), "window": self.window, "parts": compiler.parts}
        return compiler.pin(self.mode.run(_signed_weights, scores, *sight, bias, **constants))[0]

    def mix(self, signed: Tensor, value: Tensor) -> Tensor:
        return ops.matmul(self._dropped(signed), value)

    def gradients(
        self,
        signed: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        upstream: Tensor,
    ) -> tuple[Tensor, ...]:
        """Those of the unscaled scores, the queries, the keys and the values."""
        by_head = swap(upstream)
        for_weights = ops.einsum("rhqd,rhkd->rhqk", by_head, value)
        for_scores = self.mode.run(
            _score_gradient, signed, for_weights, output, upstream, **self._constants(query)
        )
        return (
            for_scores,
            ops.matmul(for_scores, key),
            ops.einsum("rhqk,rhqd->rhkd", for_scores, query),
            ops.einsum("rhqk,rhqd->rhkd", self._dropped(signed), by_head),
        )

    def _constants(self, like: Tensor) -> dict[str, float]:
        faint = 1.0 if ops.dtype(like) == "float16" else _FAINT
        return {"scale": self.scale, "rate": self.rate, "faint": faint}

    def _dropped(self, signed: Tensor) -> Tensor:
        return ops.relu(signed) if self.rate and ops.dtype(signed) == "float16" else signed

    def _for_bias(self, for_scores: Tensor, bias: Tensor) -> Tensor:
        found = wide(for_scores)
        found = ops.sum(found, 0, keepdims=True) if bias.shape[0] == 1 else found
        return ops.cast(found / self.scale, bias.dtype)


def with_gradient(function: Function, sight: Sight, *inputs: Tensor) -> Tensor:
    """`function(sight, *inputs)` returns an output, and the backward pass from it to `inputs`.

    The sight goes in as arguments too, since JAX cannot recompute a closure over it.
    """
    marks = [x for x in sight if x is not None]

    @ops.custom_gradient
    def run(*tensors: Tensor) -> tuple[Tensor, Function]:
        supply = iter(tensors[len(inputs) :])
        own = Sight(*(None if x is None else next(supply) for x in sight))
        output, backward = function(own, *tensors[: len(inputs)])
        return output, lambda upstream: (*backward(upstream), *[None] * len(marks))

    return run(*inputs, *marks)


def visible(sight: Sight, window: int | None) -> Tensor:
    """[rows, 1, queries, keys]"""
    keys = sight.key_examples
    same = ops.equal(sight.query_examples[:, None, :, None], keys[:, None, None, :])
    if sight.places is None:
        return same
    distances = sight.places[:, None, :, None] - ops.arange(ops.shape(keys)[1], dtype="int32")
    return same & (ops.abs(distances) <= window)


def swap(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 2, 1, 3))


def _signed_weights(
    scores: Tensor,
    *others: Tensor | None,
    scale: float,
    rate: float,
    faint: float,
    window: int | None,
    parts: int,
) -> Tensor:
    """The softmax over what the query sees, scaled for dropout, and negative where dropped."""
    sight, bias = Sight(*others[:-1]), others[-1]
    scaled = biased(wide(scores) * scale, bias)
    weights = softmax(ops.where(visible(sight, window), scaled, -1e9), parts)
    if rate:
        keep = kept(weights, sight.lines, sight.columns, rate)
        weights *= ops.where(keep, 1 / (1 - rate), -faint / (1 - rate))
    return ops.cast(weights, scores.dtype)


def _score_gradient(
    signed: Tensor,
    for_weights: Tensor,
    output: Tensor,
    upstream: Tensor,
    *,
    scale: float,
    rate: float,
    faint: float,
) -> Tensor:
    mean = swap(ops.sum(wide(output) * wide(upstream), axis=-1, keepdims=True)) * (1 - rate)
    factor = ops.where(wide(signed) > 0, wide(for_weights) - mean, mean / faint)
    return ops.cast(wide(signed) * factor * scale, signed.dtype)

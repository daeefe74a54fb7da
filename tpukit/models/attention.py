"""Attention within each example of a packed row, with a backward pass written to move few bytes.

On long rows the time goes into sweeps over the scores. So one tensor of weights is stored, in the
compute dtype, and the matmuls read it as it is: a dropped weight is kept there, negated and scaled
down until it vanishes in any sum. And the sum that the softmax's gradient takes over each line of
scores comes from the much smaller output instead (Dao et al. 2022, "FlashAttention").
"""

from collections.abc import Callable

from tpukit.models import ops
from tpukit.models.kernels import wide
from tpukit.models.mode import Mode
from tpukit.models.noise import kept
from tpukit.models.ops import Tensor
from tpukit.models.reductions import softmax

_FAINT = 2.0**-40  # float16 has no room for it, and pays for a sweep that zeroes dropped weights


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    examples: tuple[Tensor, Tensor],
    words: tuple[Tensor | None, Tensor | None],
    rate: float,
    mode: Mode,
) -> Tensor:
    """Maps tensors of [rows, heads, places, size] to one of [rows, places, heads, size].

    `examples` are those of the queries and of the keys, and `words` dropout's lines and columns.
    """
    rate = 0.0 if words[0] is None else rate
    compiler = mode.compiler
    if not rate and examples[0] is examples[1]:
        fused = compiler.attention(query, key, value, examples[0])
        if fused is not None:
            return fused
    faint = 1.0 if ops.dtype(query) == "float16" else _FAINT
    constants = {"scale": query.shape[-1] ** -0.5, "rate": rate, "faint": faint}

    def weigh(query: Tensor, key: Tensor) -> Tensor:
        scores = ops.einsum("rhqd,rhkd->rhqk", query, key)
        signed = mode.run(
            _signed_weights, scores, *examples, *words, **constants, parts=compiler.parts
        )
        return compiler.pin(signed)[0]

    def dropped(signed: Tensor) -> Tensor:
        return ops.relu(signed) if rate and faint == 1 else signed

    @ops.custom_gradient
    def run(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        query, key, value = compiler.pin(query, key, value)
        stored = weigh(query, key)
        output = _swap(ops.matmul(dropped(stored), value))

        def backward(upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            if mode.recompute == "attention":
                signed = weigh(*compiler.after(upstream, query, key))
            else:  # or work on `stored` might be done early, and its result stored as well
                signed, upstream = compiler.pin(stored, upstream)
            by_head = _swap(upstream)
            for_weights = ops.einsum("rhqd,rhkd->rhqk", by_head, value)
            for_scores = mode.run(
                _score_gradient, signed, for_weights, output, upstream, **constants
            )
            return (
                ops.matmul(for_scores, key),
                ops.einsum("rhqk,rhqd->rhkd", for_scores, query),
                ops.einsum("rhqk,rhqd->rhkd", dropped(signed), by_head),
            )

        return output, backward

    return run(query, key, value)


def _swap(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 2, 1, 3))


def _signed_weights(
    scores: Tensor,
    query_examples: Tensor,
    key_examples: Tensor,
    lines: Tensor | None,
    columns: Tensor | None,
    *,
    scale: float,
    rate: float,
    faint: float,
    parts: int,
) -> Tensor:
    """The softmax over the query's own example, scaled for dropout, and negative where dropped."""
    visible = ops.equal(query_examples[:, None, :, None], key_examples[:, None, None, :])
    weights = softmax(ops.where(visible, wide(scores) * scale, -1e9), parts)
    if rate:
        weights *= ops.where(
            kept(weights, lines, columns, rate), 1 / (1 - rate), -faint / (1 - rate)
        )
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
    mean = _swap(ops.sum(wide(output) * wide(upstream), axis=-1, keepdims=True)) * (1 - rate)
    factor = ops.where(wide(signed) > 0, wide(for_weights) - mean, mean / faint)
    return ops.cast(wide(signed) * factor * scale, signed.dtype)

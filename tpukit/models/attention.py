"""Attention within each example of a packed row, with a backward pass written to move few bytes.

On long rows the time goes into sweeps over the scores. So one tensor of weights is stored, in the
compute dtype, and the matmuls read it as it is: a dropped weight is kept there, negated and scaled
down until it vanishes in any sum. And the sum that the softmax's gradient takes over each line of
scores comes from the much smaller output instead (Dao et al. 2022, "FlashAttention").
"""

from tpukit.models import ops
from tpukit.models.compiler import Function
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
    bias: Tensor | None = None,
) -> Tensor:
    """Maps tensors of [rows, heads, places, size] to one of [rows, places, heads, size].

    `examples` are those of the queries and of the keys, and `words` dropout's lines and columns.
    `bias` is added to the scaled scores. It has their shape, but may have one row for all.
    """
    compiler, rate = mode.compiler, 0.0 if words[0] is None else rate
    if not rate and bias is None and examples[0] is examples[1]:
        fused = compiler.attention(query, key, value, examples[0])
        if fused is not None:
            return fused
    faint, scale = 1.0 if ops.dtype(query) == "float16" else _FAINT, query.shape[-1] ** -0.5
    constants = {"scale": scale, "rate": rate, "faint": faint}

    def weigh(query: Tensor, key: Tensor, *others: Tensor | None) -> Tensor:
        scores = ops.einsum("rhqd,rhkd->rhqk", query, key)
        signed = mode.run(_signed_weights, scores, *others, **constants, parts=compiler.parts)
        return compiler.pin(signed)[0]

    def dropped(signed: Tensor) -> Tensor:
        return ops.relu(signed) if rate and faint == 1 else signed

    @ops.custom_gradient
    def run(query: Tensor, key: Tensor, value: Tensor, *biases: Tensor) -> tuple[Tensor, Function]:
        query, key, value = compiler.pin(query, key, value)
        inputs = query, key, *examples, *words, *biases
        stored = weigh(*inputs)
        output = _swap(ops.matmul(dropped(stored), value))

        def backward(upstream: Tensor) -> tuple[Tensor, ...]:
            if mode.recompute == "attention":
                signed = weigh(*compiler.after(upstream, *inputs))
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
                *(_for_bias(for_scores, each) / scale for each in biases),
            )

        return output, backward

    return run(query, key, value, *(() if bias is None else (bias,)))


def _for_bias(for_scores: Tensor, bias: Tensor) -> Tensor:
    return ops.sum(wide(for_scores), 0, keepdims=True) if bias.shape[0] == 1 else wide(for_scores)


def _swap(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, 2, 1, 3))


def _signed_weights(
    scores: Tensor,
    query_examples: Tensor,
    key_examples: Tensor,
    lines: Tensor | None,
    columns: Tensor | None,
    bias: Tensor | None = None,
    *,
    scale: float,
    rate: float,
    faint: float,
    parts: int,
) -> Tensor:
    """The softmax over the query's own example, scaled for dropout, and negative where dropped."""
    visible = ops.equal(query_examples[:, None, :, None], key_examples[:, None, None, :])
    scaled = wide(scores) * scale
    weights = softmax(ops.where(visible, scaled if bias is None else scaled + bias, -1e9), parts)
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

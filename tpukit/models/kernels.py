"""The arithmetic between an encoder's matmuls, as pure functions of tensors.

Each reads and writes the compute dtype and works in float32 inside, so that a compiler can fuse it
into one sweep over memory. `lines` and `columns` are a site's words from `noise`; None turns its
dropout off. `parts` is for `reductions`.
"""

from collections.abc import Callable, Sequence

from tpukit.models import ops
from tpukit.models.noise import kept
from tpukit.models.ops import Tensor
from tpukit.models.reductions import column_sums, line_means

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: x * (0.5 + 0.5 * ops.erf(x * 0.5**0.5)),  # the library's erfc is slower
    "gelu_new": lambda x: ops.gelu(x, approximate=True),
    "gelu_pytorch_tanh": lambda x: ops.gelu(x, approximate=True),
    "relu": lambda x: ops.relu(x),
    "silu": lambda x: x * ops.sigmoid(x),
    "tanh": lambda x: ops.tanh(x),
}


def dropout(x: Tensor, lines: Tensor | None, columns: Tensor | None, rate: float) -> Tensor:
    if lines is None or not rate:
        return x
    return ops.where(kept(x, lines, columns, rate), x * (1 / (1 - rate)), 0.0)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, parts: int = 1) -> Tensor:
    centred = x - line_means(x, parts)
    return centred * ops.rsqrt(line_means(ops.square(centred), parts) + epsilon) * gamma + beta


def norm_and_drop(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    lines: Tensor | None,
    columns: Tensor | None,
    *,
    epsilon: float,
    rate: float,
    dtype: str,
) -> Tensor:
    return ops.cast(dropout(layer_norm(wide(x), gamma, beta, epsilon), lines, columns, rate), dtype)


def add_and_norm(
    x: Tensor,
    bias: Tensor,
    residual: Tensor,
    gamma: Tensor,
    beta: Tensor,
    lines: Tensor | None,
    columns: Tensor | None,
    *,
    epsilon: float,
    rate: float,
    parts: int,
) -> Tensor:
    total = dropout(wide(x) + bias, lines, columns, rate) + wide(residual)
    return ops.cast(layer_norm(total, gamma, beta, epsilon, parts), x.dtype)


def add_and_norm_gradient(
    upstream: Tensor,
    x: Tensor,
    bias: Tensor,
    residual: Tensor,
    gamma: Tensor,
    beta: Tensor,
    lines: Tensor | None,
    columns: Tensor | None,
    *,
    epsilon: float,
    rate: float,
    parts: int,
    pin: Callable[[Sequence[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    """Two sweeps, one for the means along each line and one for the rest.

    An automatic gradient takes six, and writes float32 between them.
    """
    total = dropout(wide(x) + bias, lines, columns, rate) + wide(residual)
    scaled = wide(upstream) * gamma
    terms = total, total * total, scaled, scaled * total
    mean, square, drift, product = pin([line_means(each, parts) for each in terms])
    inverse = ops.rsqrt(ops.relu(square - mean * mean) + epsilon)
    normal = (total - mean) * inverse
    for_total = (scaled - drift - normal * ((product - drift * mean) * inverse)) * inverse
    for_x = dropout(for_total, lines, columns, rate)
    for_bias, for_gamma, for_beta = (
        column_sums(each, parts) for each in (for_x, wide(upstream) * normal, wide(upstream))
    )
    return [ops.cast(for_x, x.dtype), for_bias, ops.cast(for_total, x.dtype), for_gamma, for_beta]


def activate(x: Tensor, bias: Tensor, *, name: str) -> Tensor:
    return ops.cast(_ACTIVATIONS[name](wide(x) + bias), x.dtype)


def split_heads(x: Tensor, bias: Tensor, *, heads: int, size: int) -> list[Tensor]:
    """[rows, length, n * heads * size] to n tensors of [rows, heads, length, size]."""
    rows, length, width = ops.shape(x)
    x = ops.cast(wide(x) + bias, x.dtype)
    parts = ops.reshape(x, (rows, length, width // (heads * size), heads, size))
    return ops.unstack(ops.transpose(parts, (2, 0, 3, 1, 4)))


def wide(x: Tensor) -> Tensor:
    return ops.cast(x, "float32")


GRADIENTS: dict[Callable[..., Tensor], Callable[..., list[Tensor]]] = {
    add_and_norm: add_and_norm_gradient
}
"""What a compiled kernel uses in place of its automatic gradient, for its float inputs."""

ADD_BIAS = (activate, split_heads)
"""Kernels of `x + bias`, so that the bias's gradient is a sum of that of `x`."""

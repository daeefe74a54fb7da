"""The arithmetic between an encoder's matmuls, as pure functions of tensors.

Each reads and writes the compute dtype and works in float32 inside, so that a compiler can fuse it
into one sweep over memory. `lines` and `columns` are a site's words from `noise`; None turns its
dropout off. A bias may be None too. `parts` is for `reductions`.
"""

from collections.abc import Callable, Sequence

from tpukit.models import ops
from tpukit.models.noise import kept
from tpukit.models.ops import Tensor
from tpukit.models.reductions import column_sums, line_means

Pin = Callable[[Sequence[Tensor]], Sequence[Tensor]]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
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


def layer_norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, parts: int = 1
) -> Tensor:
    centred = x - line_means(x, parts)
    normal = centred * ops.rsqrt(line_means(ops.square(centred), parts) + epsilon)
    return biased(normal * gamma, beta)


def norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None, *, epsilon: float, dtype: str, parts: int
) -> Tensor:
    return ops.cast(layer_norm(wide(x), gamma, beta, epsilon, parts), dtype)


def norm_gradient(
    upstream: Tensor,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    *,
    epsilon: float,
    dtype: str,
    parts: int,
    pin: Pin,
) -> list[Tensor | None]:
    for_x, for_gamma, for_beta = _through_norm(upstream, wide(x), gamma, epsilon, parts, pin)
    return [ops.cast(for_x, x.dtype), for_gamma, None if beta is None else for_beta]


def norm_and_drop(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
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
    pin: Pin,
) -> list[Tensor]:
    total = dropout(wide(x) + bias, lines, columns, rate) + wide(residual)
    for_total, for_gamma, for_beta = _through_norm(upstream, total, gamma, epsilon, parts, pin)
    for_x = dropout(for_total, lines, columns, rate)
    for_bias = column_sums(for_x, parts)
    return [ops.cast(for_x, x.dtype), for_bias, ops.cast(for_total, x.dtype), for_gamma, for_beta]


def _through_norm(
    upstream: Tensor, x: Tensor, gamma: Tensor, epsilon: float, parts: int, pin: Pin
) -> list[Tensor]:
    """The gradients of x, gamma and beta, in one sweep for the lines' means and one for the rest.

    An automatic gradient takes six, and writes float32 between them.
    """
    scaled = wide(upstream) * gamma
    terms = x, x * x, scaled, scaled * x
    mean, square, drift, product = pin([line_means(each, parts) for each in terms])
    inverse = ops.rsqrt(ops.relu(square - mean * mean) + epsilon)
    normal = (x - mean) * inverse
    for_x = (scaled - drift - normal * ((product - drift * mean) * inverse)) * inverse
    return [for_x, column_sums(wide(upstream) * normal, parts), column_sums(wide(upstream), parts)]


def activate(x: Tensor, bias: Tensor | None, *, name: str) -> Tensor:
    return ops.cast(ACTIVATIONS[name](biased(x, bias)), x.dtype)


def gate(
    x: Tensor,
    bias: Tensor | None,
    lines: Tensor | None,
    columns: Tensor | None,
    *,
    name: str,
    rate: float,
) -> Tensor:
    """The activation of the first half of `x`, times its second half."""
    first, second = ops.split(biased(x, bias), 2, axis=-1)
    return ops.cast(dropout(ACTIVATIONS[name](first) * second, lines, columns, rate), x.dtype)


def split_heads(x: Tensor, bias: Tensor | None, *, heads: int, size: int) -> list[Tensor]:
    """[rows, length, n * heads * size] to n tensors of [rows, heads, length, size]."""
    rows, length, width = ops.shape(x)
    x = x if bias is None else ops.cast(biased(x, bias), x.dtype)
    parts = ops.reshape(x, (rows, length, width // (heads * size), heads, size))
    return ops.unstack(ops.transpose(parts, (2, 0, 3, 1, 4)))


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Turns each head by its place's angles (Su et al. 2021, "RoFormer")."""
    cosines, sines = (ops.stop_gradient(each)[:, None] for each in (cosines, sines))
    first, second = ops.split(wide(x), 2, axis=-1)
    halves = first * cosines - second * sines, second * cosines + first * sines
    return ops.cast(ops.concatenate(halves, axis=-1), x.dtype)


def rotate_gradient(
    upstream: Tensor, x: Tensor, cosines: Tensor, sines: Tensor, *, pin: Pin
) -> list[Tensor]:
    return [rotate(upstream, cosines, -sines)]


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """In float32."""
    return wide(x) if bias is None else wide(x) + wide(bias)


def wide(x: Tensor) -> Tensor:
    return ops.cast(x, "float32")


GRADIENTS: dict[Callable[..., Tensor], Callable[..., list[Tensor]]] = {
    add_and_norm: add_and_norm_gradient,
    norm: norm_gradient,
    rotate: rotate_gradient,
}
"""What a compiled kernel uses in place of its automatic gradient, for its first inputs."""

ADD_BIAS = (activate, split_heads)
"""Kernels of `x + bias`, so that the bias's gradient is a sum of that of `x`."""

"""Sums, means and a softmax that can first fold their axis into fewer terms.

XLA vectorises a CPU's elementwise arithmetic, and not its reductions. With `parts=8`, seven eighths
of a reduction become elementwise. Other devices are best left with `parts=1`.
"""

import functools
from collections.abc import Callable

from tpukit.models import ops
from tpukit.models.ops import Tensor


def line_means(x: Tensor, parts: int) -> Tensor:
    return _line_sums(x, parts) / x.shape[-1]


def softmax(x: Tensor, parts: int) -> Tensor:
    if parts == 1:
        return ops.softmax(x)
    powers = ops.exp(x - ops.max(_fold(x, parts, ops.maximum), axis=-1, keepdims=True))
    return powers * (1 / _line_sums(powers, parts))


def column_sums(x: Tensor, parts: int) -> Tensor:
    """The float32 sum of a [rows, places, width] tensor over its first two axes."""
    if parts == 1:
        return ops.sum(ops.cast(x, "float32"), axis=(0, 1))
    rows, places, width = ops.shape(x)
    lines = ops.pad(ops.reshape(x, (-1, width)), [[0, -(rows * places) % parts], [0, 0]])
    neighbours = ops.unstack(ops.reshape(lines, (-1, parts, width)), axis=1)
    return ops.sum(functools.reduce(ops.add, (ops.cast(n, "float32") for n in neighbours)), axis=0)


def _line_sums(x: Tensor, parts: int) -> Tensor:
    return ops.sum(_fold(x, parts, ops.add), axis=-1, keepdims=True)


def _fold(x: Tensor, parts: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    if parts == 1 or (x.shape[-1] or 0) % parts:  # one that varies does so by whole blocks
        return x
    return functools.reduce(combine, ops.split(x, parts, axis=-1))

"""Dropout's randomness: a few words for each pass, from which every mask follows.

An element is dropped by the high bits of a product of two random odd words, its line's and its
column's (Dietzfelbinger et al. 1997, multiply-shift hashing). One multiplication fuses with the
arithmetic around it, so no mask is ever stored. The sites of a model share their lines' words, as
if they were the columns of one wide matrix.
"""

from tpukit.models import ops
from tpukit.models.ops import Tensor


def seed_of(run: Tensor, *places: Tensor | int) -> Tensor:
    """Two words that stand for a run's seed and a place in it, such as a step and a replica."""
    low, high = ops.cast(run, "uint32"), _word(0)
    for place in places:
        mixed = _mix(low + ops.cast(place, "uint32"))
        low, high = _mix(high + mixed), mixed
    return ops.stack([low, high])


def words(seed: Tensor, first: int, lines: Tensor | int, columns: Tensor | int) -> Tensor:
    """Part of an endless table of random odd uint32, which the two integers of `seed` fix."""
    key = ops.cast(seed, "uint32")
    key = _mix(key ^ _mix(ops.stack([key[1], key[0] + _word(1)])))
    # The key comes in before the broadcast, or the indices would be stored as a constant.
    down = _mix(key[0] + ops.cast(first + ops.arange(lines, dtype="int32"), "uint32"))
    across = _mix(key[1] + ops.cast(ops.arange(columns, dtype="int32"), "uint32"))
    return _mix(down[:, None] + across) | _word(1)


def kept(x: Tensor, lines: Tensor, columns: Tensor, rate: float) -> Tensor:
    """The mask for `x`. `lines` has its shape but for the last axis, which `columns` covers."""
    return lines[..., None] * columns[: ops.shape(x)[-1]] >= _word(int(rate * 2**32))


def _mix(x: Tensor) -> Tensor:
    """A permutation of 32-bit words, with constants from Wellons's hash prospector."""
    x = (x ^ ops.right_shift(x, 16)) * _word(0x21F0AAAD)
    x = (x ^ ops.right_shift(x, 15)) * _word(0x735A2D97)
    return x ^ ops.right_shift(x, 15)


def _word(number: int) -> Tensor:
    return ops.convert_to_tensor(number, "uint32")

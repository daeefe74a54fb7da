"""Attention within a window, as many short rows: a block of queries, with the keys around it."""

from tpukit.models import ops
from tpukit.models.attention.scores import Scores, Sight
from tpukit.models.ops import Tensor


def pays(length: int, window: int | None) -> bool:
    """A query meets four times its window of keys, and the keys have to be copied for that."""
    return window is not None and length >= 6 * window


def attend(scores: Scores, query: Tensor, key: Tensor, value: Tensor, sight: Sight) -> Tensor:
    window, (_, heads, length, size) = scores.window, query.shape
    assert window is not None

    def cut(x: Tensor, around: bool) -> Tensor:
        return scores.mode.run(_cut, x, window=window, around=around)

    def cut_marks(x: Tensor, around: bool) -> Tensor:
        return _cut(x[..., None], window=window, around=around)[..., 0]

    examples = sight.key_examples[:, None] + 1  # so that 0 is for places beyond the row
    sight = Sight(
        cut_marks(examples, False)[:, 0],
        cut_marks(examples, True)[:, 0],
        window + ops.arange(2 * window, dtype="int32")[None],
        cut_marks(sight.lines, False) if scores.rate else None,
        sight.columns,
    )
    inputs = cut(query, False), cut(key, True), cut(value, True), sight
    found = scores.fused(*inputs)
    found = scores.whole(*inputs) if found is None else found
    return ops.reshape(found, (-1, length + -length % (2 * window), heads, size))[:, :length]


def _cut(x: Tensor, *, window: int, around: bool) -> Tensor:
    """[rows, heads, length, size] in blocks of two windows, and if `around`, one on each side."""
    _, heads, length, size = x.shape
    block, margin = 2 * window, window * around
    blocks = -(-length // block)
    x = ops.pad(x, [[0, 0], [0, 0], [margin, margin + blocks * block - length], [0, 0]])
    x = ops.transpose(ops.reshape(x, (-1, heads, blocks + around, block, size)), (0, 2, 1, 3, 4))
    if around:
        x = ops.concatenate([x[:, :-1], x[:, 1:]], axis=3)
    return ops.reshape(x, (-1, heads, block + 2 * margin, size))

"""Attention for one block of queries at a time, so that memory is linear in the length.

Nothing of the scores is stored: the backward pass works each block's out again.
"""

from collections.abc import Callable

from tpukit.models import ops
from tpukit.models.attention.scores import Scores, Sight, swap, visible, with_gradient
from tpukit.models.compiler import Function
from tpukit.models.kernels import wide
from tpukit.models.ops import Tensor

SIZE = 512
_SIZE_WITH_ANY_SHAPE = 256  # there a block meets only its own examples' keys, so less is better


def attend(scores: Scores, query: Tensor, key: Tensor, value: Tensor, sight: Sight) -> Tensor:
    compiler, queries, keys = scores.mode.compiler, ops.shape(query)[2], ops.shape(key)[2]
    any_shape = compiler.compact or not isinstance(keys, int)
    most = _SIZE_WITH_ANY_SHAPE if any_shape else SIZE
    size = min(most, queries) if isinstance(queries, int) else ops.minimum(most, queries)
    number = (queries + size - 1) // size

    def in_blocks(x: Tensor, axis: int) -> Tensor:
        """With the blocks along a new first axis."""
        shape = ops.shape(x)
        x = ops.pad(
            x, [[0, number * size - queries if n == axis else 0] for n in range(len(shape))]
        )
        x = ops.reshape(x, (*shape[:axis], number, size, *shape[axis + 1 :]))
        return ops.transpose(x, (axis, *range(axis), *range(axis + 1, len(shape) + 1)))

    def joined(blocks: Tensor) -> Tensor:
        """[blocks, rows, heads, places, size] to [rows, places, heads, size]."""
        x, (rows, heads, _, width) = ops.transpose(blocks, (1, 0, 3, 2, 4)), ops.shape(query)
        return ops.reshape(x, (rows, number * size, heads, width))[:, :queries]

    def parts(sight: Sight, key: Tensor, value: Tensor) -> Callable[[Tensor], tuple]:
        """For a block's index: the first key that it meets, its keys, values and sight."""
        marks = sight.query_examples, sight.places, sight.lines
        blocked = [None if x is None else in_blocks(x, len(x.shape) - 1) for x in marks]

        def part(index: Tensor) -> tuple:
            examples, places, lines = (None if x is None else x[index] for x in blocked)
            own = Sight(examples, sight.key_examples, places, lines, sight.columns)
            if not any_shape:
                return None, key, value, own
            start, end = _span(own, scores.window, most)
            return start, key[:, :, start:end], value[:, :, start:end], own.of_keys(start, end)

        return part

    def run(sight: Sight, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Function]:
        query, key, value = compiler.pin(query, key, value)
        blocks, part = in_blocks(query, 2), parts(sight, key, value)

        def forward(nothing: tuple, index: Tensor) -> tuple[tuple, Tensor]:
            _, key, value, own = part(index)
            return nothing, scores.mix(scores.weigh(blocks[index], key, own), value)

        output = joined(compiler.scan(forward, (), blocks)[1])

        def backward(upstream: Tensor) -> tuple[Tensor, ...]:
            results = in_blocks(output, 1), in_blocks(upstream, 1)

            def step(sums: tuple[Tensor, ...], index: Tensor) -> tuple[tuple, Tensor]:
                (start, key, value, own), query = part(index), blocks[index]
                signed = scores.weigh(query, key, own)
                _, for_query, *found = scores.gradients(
                    signed, query, key, value, *(x[index] for x in results)
                )
                return tuple(map(_add, sums, found, [start] * 2)), for_query

            zeros = ops.zeros_like(key, "float32")
            sums, for_query = compiler.scan(step, (zeros, zeros), blocks)
            return swap(joined(for_query)), *(ops.cast(x, key.dtype) for x in sums)

        return output, backward

    return with_gradient(run, sight, query, key, value)


def _span(sight: Sight, window: int | None, step: int) -> tuple[Tensor, Tensor]:
    """Whole steps of keys, at least one, that hold all that any real query sees."""
    seen = visible(sight, window)[:, 0] & (sight.query_examples[:, :, None] > 0)
    seen = ops.max(ops.cast(seen, "int32"), axis=(0, 1))
    steps = ops.arange(ops.shape(seen)[0], dtype="int32") // step
    last = ops.max(steps * seen)
    return ops.min(ops.where(seen > 0, steps, last)) * step, (last + 1) * step


def _add(total: Tensor, part: Tensor, start: Tensor | None) -> Tensor:
    if start is not None:
        after = ops.shape(total)[2] - start - ops.shape(part)[2]
        part = ops.pad(part, [[0, 0], [0, 0], [start, after], [0, 0]])
    return total + ops.reshape(wide(part), ops.shape(total))

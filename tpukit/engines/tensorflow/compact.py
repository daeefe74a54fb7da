"""Takes the padding out of rows for the layers that work token by token, and puts it back."""

from collections.abc import Callable

import tensorflow as tf

from tpukit.models.compiler import Places


class CompactPlaces(Places):
    """Dense layers see the used places as one long row, [1, used places, ...].

    Its length depends on the data, so this is not for a device that needs static shapes.
    """

    def __init__(
        self, examples: tf.Tensor, score_lines: tf.Tensor | None, sizes_per_doubling: int = 16
    ) -> None:
        used = tf.reshape(examples > 0, [-1])
        size = compact_size(examples, sizes_per_doubling)
        found = tf.cast(tf.where(used)[:, 0], tf.int32)
        # Each gives the other side's index of a place, or one past the end if it has none.
        self._in_rows = tf.pad(found, [[0, size - tf.size(found)]], "CONSTANT", tf.size(used))
        self._in_line = tf.where(used, tf.cumsum(tf.cast(used, tf.int32)) - 1, size)
        super().__init__(examples, score_lines)

    def squeeze(self, x: tf.Tensor) -> tf.Tensor:
        return tf.expand_dims(_move(x, self._in_rows, self._in_line), 0)

    def spread(self, x: tf.Tensor) -> tf.Tensor:
        places = self.examples.shape[1]
        return tf.reshape(_move(x, self._in_line, self._in_rows), [-1, places, *x.shape[2:]])


def compact_size(examples: tf.Tensor, sizes_per_doubling: int = 16) -> tf.Tensor:
    """The number of used places, rounded up, as kernels are compiled anew for each size."""
    used = tf.maximum(tf.math.count_nonzero(examples, dtype=tf.int32), 1)
    powers = tf.constant([2**exponent for exponent in range(31)])
    step = tf.maximum(tf.reduce_max(tf.where(powers <= used, powers, 0)) // sizes_per_doubling, 32)
    return (used + step - 1) // step * step


def _move(x: tf.Tensor, sources: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """No used place is read twice, so the gradient is a gather too, and not a scatter."""

    @tf.custom_gradient
    def move(lines: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.concat([upstream, tf.zeros_like(upstream[:1])], 0), targets)

        return tf.gather(lines, tf.minimum(sources, tf.shape(lines)[0] - 1)), backward

    return move(tf.reshape(x, [-1, *x.shape[2:]]))

"""Cuts one replica's batch into micro-batches that all have the same size."""

from typing import Any

import tensorflow as tf

from tpukit.errors import UsageError
from tpukit.keras_fit.lines import Line
from tpukit.models.ops import Tensor


class MicroBatches:
    """The size is the largest that divides the batch, up to `most` examples for each device.

    So nothing is padded, which losses and metrics would see, and one traced pass serves them all.
    `size` and `passes` are Python integers where the batch's size is static.
    """

    def __init__(self, batch: Any, most: int, line: Line) -> None:
        self._batch, self._line = batch, line
        tensors = [x for x in tf.nest.flatten(batch) if x is not None]
        sizes: set[Any] = {x.shape[0] if len(x.shape) else "a scalar" for x in tensors} - {None}
        if len(sizes) > 1:
            raise UsageError(
                "tpukit.accumulate splits every tensor of a batch along its first dimension, but "
                f"these differ in it: {', '.join(sorted(map(str, sizes)))}."
            )
        if sizes:
            (self.examples,) = sizes
            shards = line.shards(self.examples)
            candidates = range(shards, shards * most + 1, shards)
            self.size = max(size for size in candidates if self.examples % size == 0)
        elif isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy):
            raise UsageError(
                "On a TPU, tpukit.accumulate needs batches of one known size. Batch the data with "
                "drop_remainder=True, in a size that the number of replicas divides."
            )
        else:  # a size that only TensorFlow leaves unknown
            self.examples = tf.shape(tensors[0])[0]
            candidates = tf.range(1, most + 1)
            self.size = tf.reduce_max(tf.where(self.examples % candidates == 0, candidates, 1))
        self.passes = self.examples // self.size

    def __getitem__(self, index: Tensor | int) -> Any:
        def part(x: Tensor | None) -> Tensor | None:
            return x if x is None else self._line.micro_batch(x, index, self.size)

        return tf.nest.map_structure(part, self._batch)

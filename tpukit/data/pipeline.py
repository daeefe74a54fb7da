"""The one route from shards to the step. It is all tf.data ops, so a pod's workers can run it."""

import dataclasses
from collections.abc import Callable, Mapping

import tensorflow as tf

from tpukit.data.manifest import Records
from tpukit.data.packing import Batch, pack
from tpukit.data.shards import SHUFFLE_SHARDS
from tpukit.planner.layout import Layout, of_tier

_PARALLEL = 4  # updates that are packed at a time
_plain = tf.autograph.experimental.do_not_convert  # converting would only slow the start

Features = Mapping[str, tf.RaggedTensor]
Targets = Callable[[Features, tf.Tensor], Batch]
"""Says what is scored in parsed records, given two integers that seed any random choice."""


@dataclasses.dataclass(frozen=True)
class Feed:
    records: Records
    layout: Layout
    targets: Targets

    def training(self, seed: int, first_step: int) -> tf.data.Dataset:
        """Packed updates without end, from `first_step` on. An epoch's last one may be smaller."""
        size = self.layout.batch_size
        per_epoch = -(-self.records.manifest.examples // size)
        first_epoch, done = divmod(first_step, per_epoch)

        @_plain
        def epoch(number: tf.Tensor) -> tf.data.Dataset:
            skip = tf.cast(number == first_epoch, tf.int64) * done * size
            return shuffled_epoch(self.records, seed, number, skip).batch(size)

        updates = tf.data.Dataset.counter(first_epoch).flat_map(epoch).enumerate(first_step)
        return self._packed(updates, seed)

    def inference(self, tier: str = "") -> tf.data.Dataset:
        """Single passes over the texts of one tier in order, with no pass that is wholly empty.

        `first` is the number of examples before those that `slot_examples` counts.
        """
        layout, size = self.layout, self.layout.tiers[tier].micro_batch_size
        serialized = tf.data.TFRecordDataset(self.records.paths).take(self.records.examples)

        @_plain
        def passes(window: tf.Tensor, packed: dict[str, tf.Tensor]) -> tf.data.Dataset:
            packed = of_tier(packed, tier)
            rows = packed.pop("rows")

            @_plain
            def one(start: tf.Tensor) -> dict[str, tf.Tensor]:
                chosen = start + tf.range(size)
                return {
                    **{name: tf.gather(x, chosen, axis=1) for name, x in packed.items()},
                    "first": tf.fill([layout.replicas], window * layout.batch_size),
                }

            return tf.data.Dataset.from_tensor_slices(tf.range(0, rows[0], size)).map(one)

        windows = serialized.batch(layout.batch_size).enumerate()
        return self._packed(windows, seed=0, static=False).enumerate().flat_map(passes)

    def _packed(self, numbered: tf.data.Dataset, seed: int, static: bool = True) -> tf.data.Dataset:
        @_plain
        def convert(number: tf.Tensor, serialized: tf.Tensor) -> dict[str, tf.Tensor]:
            key = tf.stack([tf.constant(seed, tf.int64), number])
            return pack(self.targets(parse(self.records, serialized), key), self.layout, static)

        # The tuner can miss the signal to stop, and closing an iterator then takes up to a minute.
        options = tf.data.Options()
        options.autotune.enabled = False
        packed = numbered.map(convert, num_parallel_calls=_PARALLEL, deterministic=True)
        return packed.with_options(options)


def parse(records: Records, serialized: tf.Tensor) -> Features:
    kinds = records.manifest.features
    schema = {
        name: tf.io.RaggedFeature(tf.as_dtype(kind), row_splits_dtype=tf.int64)
        for name, kind in kinds.items()
    }
    return tf.io.parse_example(serialized, schema)


def shuffled_epoch(
    records: Records, seed: int, epoch: tf.Tensor, skip: tf.Tensor
) -> tf.data.Dataset:
    """One epoch's serialized records, less the first `skip`, in an order fixed by the arguments.

    The shards were shuffled as a whole when they were written. Each epoch deals them into new
    groups and permutes each group. Groups that lie before `skip` are never opened.
    """
    shuffle = tf.random.experimental.stateless_shuffle
    key = tf.stack([tf.constant(-1 - seed, tf.int64), epoch * 2**32])
    order = shuffle(tf.range(len(records.paths)), key, alg="philox")
    counts = tf.gather(tf.constant([s.examples for s in records.manifest.shards], tf.int64), order)
    shards = (tf.gather(records.paths, order), tf.cumsum(counts, exclusive=True), counts)

    @_plain
    def load(paths: tf.Tensor, starts: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        group = tf.data.TFRecordDataset(paths).batch(tf.reduce_sum(counts)).get_single_element()
        permuted = shuffle(group, key + tf.stack([0, 1 + starts[0]]), alg="philox")
        return permuted[tf.maximum(skip - starts[0], 0) :]

    groups = tf.data.Dataset.from_tensor_slices(shards).batch(SHUFFLE_SHARDS)
    groups = groups.filter(_plain(lambda _, starts, counts: starts[-1] + counts[-1] > skip))
    return groups.map(load).prefetch(1).unbatch()

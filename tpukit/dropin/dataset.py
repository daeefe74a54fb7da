"""TFRecords as a `tf.data.Dataset` for `fit`, `evaluate` and `predict`."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpukit import storage
from tpukit.config import Config
from tpukit.data import cache, pipeline
from tpukit.data.manifest import Records
from tpukit.dropin.schema import Schema
from tpukit.errors import UsageError

_SHUFFLE_RECORDS = 10_000
_FILES_AT_ONCE = 16
_ORDERS = 4096


def dataset(
    files: str | os.PathLike | Sequence[str | os.PathLike],
    batch_size: int,
    *,
    shuffle: bool = True,
    seed: int = 42,
    repeat: bool = False,
    skip: int = 0,
    drop_remainder: bool | None = None,
    max_seq_length: int | None = None,
    labels: Sequence[str] | None = None,
) -> tf.data.Dataset:
    """Batches of (features, labels), or of features alone if the records have no label.

    Args:
        files: Globs, as a list or joined by commas, or a folder that `tpukit prepare` wrote.
        batch_size: Examples per update, over all replicas.
        shuffle: In a new order for each epoch. Without it, the order of the files is kept,
            which in a prepared folder is not that of its input.
        repeat: Go on without end, in full batches and an order that `seed` fixes.
        skip: With `repeat`, the number of batches to leave out: a resumed run's step.
        drop_remainder: Leave out a short last batch. By default, only when shuffling for a TPU.
        max_seq_length: The length to pad records of different lengths to. A longer one is an error.
        labels: For a prepared folder, the names of the classes in id order.
    """
    if batch_size < 1 or skip < 0 or (skip and not repeat):
        raise UsageError("batch_size must be 1 or more, and skip 0 or more, with repeat=True.")
    parts = [files] if isinstance(files, str | os.PathLike) else files
    patterns = ",".join(os.fspath(part) for part in parts)
    if folder := cache.prepared_folder(patterns):
        source = _prepared(Records.open(folder, folder), seed, max_seq_length, labels)
    else:
        source = _foreign(patterns, seed, max_seq_length)

    if repeat:
        drop_remainder = True
        first, within = 0, skip * batch_size
        if source.examples:  # whole epochs need not be read to be skipped
            first, within = divmod(within, source.examples)
        epochs = tf.data.Dataset.counter(first)
    else:
        within = 0
        epochs = tf.data.Dataset.range(_ORDERS).shuffle(_ORDERS, seed).take(1)  # new each time
    if drop_remainder is None:
        drop_remainder = shuffle and bool(tf.config.list_logical_devices("TPU"))

    records = epochs.flat_map(source.shuffled if shuffle else lambda _: source.in_order)
    if source.examples and not repeat:
        records = records.apply(tf.data.experimental.assert_cardinality(source.examples))
    batches = records.skip(within).batch(batch_size, drop_remainder)
    options = tf.data.Options()  # several hosts share out batches, as they may outnumber the files
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    parsed = batches.map(source.schema.parse, tf.data.AUTOTUNE, deterministic=True)
    return parsed.prefetch(tf.data.AUTOTUNE).with_options(options)


@dataclasses.dataclass(frozen=True)
class _Source:
    schema: Schema
    in_order: tf.data.Dataset
    shuffled: Callable[[tf.Tensor], tf.data.Dataset]  # given the epoch
    examples: int | None = None


def _prepared(
    records: Records, seed: int, length: int | None, labels: Sequence[str] | None
) -> _Source:
    schema = Schema.of_prepared(records, length, labels)
    records = dataclasses.replace(records, paths=_readable(records.paths))
    return _Source(
        schema,
        tf.data.TFRecordDataset(records.paths),
        lambda epoch: pipeline.shuffled_epoch(records, seed, epoch, tf.constant(0, tf.int64)),
        records.examples,
    )


def _foreign(patterns: str, seed: int, length: int | None) -> _Source:
    """Files of any size, which are streamed through a buffer since nobody has shuffled them."""
    matches = [match for part in patterns.split(",") for match in storage.glob(part.strip())]
    paths = _readable([path for match in matches for path in storage.walk(match) or [match]])
    schema = Schema.of_files(paths, length)

    def read(paths: Any) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(paths, schema.compression)
        return records.filter(schema.is_real) if schema.has_filler else records

    def shuffled(epoch: tf.Tensor) -> tf.data.Dataset:
        key = tf.stack([tf.constant(seed, tf.int64), epoch])
        order = tf.random.experimental.stateless_shuffle(tf.constant(paths), key, alg="philox")
        mixed = tf.data.Dataset.from_tensor_slices(order).interleave(read, _FILES_AT_ONCE)
        own = tf.random.stateless_uniform([], key, 1, tf.int32.max, tf.int64, alg="philox")
        # `shuffle` would mix in the script's global seed, and fails if that is 0.
        tf.compat.v1.get_default_graph().seed = None
        return mixed.shuffle(_SHUFFLE_RECORDS, own, reshuffle_each_iteration=False)

    return _Source(schema, read(paths), shuffled)


def _readable(paths: list[str]) -> list[str]:
    """A pod's workers read the bucket themselves. One host works from a copy, if that fits."""
    if any("/job:localhost" not in device.name for device in tf.config.list_logical_devices("TPU")):
        return paths
    return cache.nearby_paths(paths, Config.from_options().cache_dir)

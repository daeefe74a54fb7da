"""The serialized records behind `tpukit.dataset`: a prepared folder, or other people's files."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tpukit import storage
from tpukit.config import Config
from tpukit.data import cache, ledger, pipeline, shards
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Records, digest
from tpukit.keras_fit.schema import Schema

_SHUFFLE_RECORDS = 10_000
_FILES_AT_ONCE = 16
_LEFT_OUT = ("bad", "unlabelled", "rejected", "empty", "blank", "loose")


@dataclasses.dataclass(frozen=True)
class Source:
    """Attributes:
    fingerprint: Identifies the records, wherever they are kept.
    shuffled: The records of an epoch, given its number.
    in_order: The records in the input's order or, if that is lost, as they are stored.
    misfit: Why those are not the input's rows one for one, if they are not.
    survey: The labels, where they are classes that have names.
    """

    name: str
    fingerprint: Callable[[], str]
    schema: Schema
    stored: tf.data.Dataset
    shuffled: Callable[[tf.Tensor], tf.data.Dataset]
    in_order: Callable[[], tf.data.Dataset]
    misfit: str | None = None
    examples: int | None = None
    survey: LabelSurvey | None = None


def open_source(patterns: str, seed: int, length: int | None) -> Source:
    if folder := cache.prepared_folder(patterns):
        return _prepared(Records.open(folder, folder), seed, length)
    return _foreign(patterns, seed, length)


def _prepared(records: Records, seed: int, length: int | None) -> Source:
    manifest, schema = records.manifest, Schema.of_prepared(records, length)
    records = dataclasses.replace(records, paths=_readable(records.paths))
    stored = tf.data.TFRecordDataset(records.paths)

    # Few records are shuffled at one stroke, in an order that depends only on their number.
    sizes = itertools.accumulate(map(storage.size, records.paths))
    few = all(size <= shards.PILE_BYTES for size in sizes)
    misfit = None
    if not few:
        misfit = f"its records were shuffled, and are over {shards.PILE_BYTES >> 20} MiB"
    elif left_out := ledger.describe({kind: manifest.counts.get(kind, 0) for kind in _LEFT_OUT}):
        misfit = f"it was prepared with {', '.join(left_out)}"

    @functools.cache
    def unshuffled() -> tf.data.Dataset:
        numbers = [b"%d" % number for number in range(records.examples)]
        (order,) = shards.shuffled([numbers], os.curdir)
        everything = stored.batch(records.examples).get_single_element()
        places = np.argsort(list(map(int, order)))
        return tf.data.Dataset.from_tensor_slices(tf.gather(everything, places))

    return Source(
        records.name,
        lambda: manifest.digest,
        schema,
        stored,
        lambda epoch: pipeline.shuffled_epoch(records, seed, epoch, tf.constant(0, tf.int64)),
        unshuffled if few else lambda: stored,
        misfit,
        records.examples,
        manifest.labels if manifest.settings["task"] == "classification" else None,
    )


def _foreign(patterns: str, seed: int, length: int | None) -> Source:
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

    def fingerprint() -> str:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            return digest(list(pool.map(storage.fingerprint, paths)))

    stored = read(paths)
    return Source(patterns, fingerprint, schema, stored, shuffled, lambda: stored)


def _readable(paths: list[str]) -> list[str]:
    """A pod's workers read the bucket themselves. One host works from a copy, if that fits."""
    if any("/job:localhost" not in device.name for device in tf.config.list_logical_devices("TPU")):
        return paths
    return cache.nearby_paths(paths, Config.from_options().cache_dir)

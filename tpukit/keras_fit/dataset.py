"""TFRecords as a `tf.data.Dataset` for `fit`, `evaluate` and `predict`."""

import os
from collections.abc import Sequence

import tensorflow as tf

from tpukit.config import Config
from tpukit.devices import backends
from tpukit.errors import UsageError
from tpukit.keras_fit.batches import Batches, Recipe
from tpukit.keras_fit.sources import open_source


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
) -> Batches:
    """Batches of (features, labels), or of features alone if the records have no label.

    `shuffle`, `repeat` and `drop_remainder` are for training. `evaluate` and `predict` take every
    example once, in the input's order. A model that has names for its classes decides their ids.

    Args:
        files: Globs, as a list or joined by commas, or a folder that `tpukit prepare` wrote.
        batch_size: Examples per update, over all replicas.
        shuffle: In a new order for each epoch.
        repeat: Go on without end, in full batches and an order that `seed` fixes.
        skip: With `repeat`, the number of batches to leave out: a resumed run's step.
        drop_remainder: Leave out a short last batch. By default, only when shuffling for a TPU.
        max_seq_length: The length to pad records of different lengths to. A longer one is an error.
        labels: For a prepared folder, the names of the classes in id order.
    """
    backends.require_tensorflow("tpukit.dataset")
    if batch_size < 1 or skip < 0 or (skip and not repeat):
        raise UsageError("batch_size must be 1 or more, and skip 0 or more, with repeat=True.")
    parts = [files] if isinstance(files, str | os.PathLike) else files
    patterns = ",".join(os.fspath(part) for part in parts)
    names = Config.from_options(labels=labels).task.labels
    source = open_source(patterns, seed, max_seq_length)
    if drop_remainder is None:
        drop_remainder = shuffle and bool(tf.config.list_logical_devices("TPU"))
    return Batches(
        Recipe(source, batch_size, shuffle, seed, repeat, skip, drop_remainder or repeat, names)
    )

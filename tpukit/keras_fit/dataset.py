"""Any input as a `tf.data.Dataset` for `fit`, `evaluate` and `predict`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tpukit.config import Config
from tpukit.errors import UsageError
from tpukit.keras_fit import reading
from tpukit.keras_fit.batches import Batches, Recipe


def dataset(
    files: Any,
    batch_size: int,
    *,
    tokenizer: Any = None,
    task: str | None = None,
    shuffle: bool = True,
    seed: int = 42,
    repeat: bool = False,
    skip: int = 0,
    drop_remainder: bool | None = None,
    max_seq_length: int | None = None,
    labels: Sequence[str] | None = None,
    **flags: Any,
) -> Batches:
    """Padded batches of (features, labels), or of features alone if the input has no labels.

    `shuffle`, `repeat` and `drop_remainder` are for training. `evaluate` and `predict` take every
    example once, in the input's order. A model that has names for its classes decides their ids.

    Args:
        files: Globs of TFRecords, as a list or joined by commas, or a folder that `tpukit prepare`
            wrote. With `tokenizer`, any files or data in memory that `tpukit.train` takes.
        batch_size: Examples per update, over all replicas.
        tokenizer: One of transformers', or the name or folder of a model.
        task: As for `from_pretrained`. By default a prepared folder's own, or "classification".
        shuffle: In a new order for each epoch.
        repeat: Go on without end, in full batches and an order that `seed` fixes.
        skip: With `repeat`, the number of batches to leave out: a resumed run's step.
        drop_remainder: Leave out a short last batch. By default, only when shuffling for a TPU.
        max_seq_length: What examples are padded to. A tokenizer cuts a longer one; without one,
            that is an error.
        labels: The names of the classes, in id order.
        flags: Those of `train` that say how to read, such as `text_columns` and `label_column`.
    """
    if batch_size < 1 or skip < 0 or (skip and not repeat):
        raise UsageError("batch_size must be 1 or more, and skip 0 or more, with repeat=True.")
    for name in flags.keys() - set(reading.FLAGS):
        raise UsageError(f"tpukit.dataset has no {name}. Its flags: {', '.join(reading.FLAGS)}.")
    paths = files if isinstance(files, list | tuple) else [files]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        files = ",".join(map(os.fspath, paths))
    flags.update(task=task, labels=labels, max_seq_length=max_seq_length)
    source = reading.open_source(files, tokenizer, shuffle, seed, flags)
    if drop_remainder is None:
        drop_remainder = shuffle and _on_tpu()
    names = Config.from_options(labels=labels).task.labels
    return Batches(
        Recipe(source, batch_size, seed, names, shuffle, repeat, skip, drop_remainder or repeat)
    )


def _on_tpu() -> bool:
    if keras.backend.backend() == "jax":
        return sys.modules["jax"].default_backend() == "tpu"
    return bool(tf.config.list_logical_devices("TPU"))

"""What a call of `fit` computes, so that a checkpoint resumes only the run that saved it."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpukit.data.manifest import digest
from tpukit.keras_fit.batches import Batches, lineage
from tpukit.keras_fit.calls import is_a
from tpukit.keras_fit.lines.base import Fit

RATE = "the optimizer's learning_rate"
_INCIDENTAL = ("name", "dtype", "jit_compile")
_OF_DIGESTS = {
    "the data": "the data has changed",
    "the model": "it trained another model",
    "the pretrained weights": "it began with other pretrained weights",
}


def of_run(fit: Fit, steps: int | None) -> dict[str, Any]:
    """By the words for each part.

    Left out are the number of epochs, since a run may be made longer, the devices, and whatever
    differs between two runs of one script: names, and weights that were drawn at random.
    """
    model = fit["self"]
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    losses = tf.nest.flatten(model.loss)
    run = {
        "the batch size": fit["batch_size"] or _batch_sizes(fit["x"]),
        "the number of steps in an epoch": steps,
        "steps_per_execution": int(tf.convert_to_tensor(model.steps_per_execution)),
        "class_weight": {str(k): float(x) for k, x in (fit["class_weight"] or {}).items()},
        "the data": digest(list(_data(fit))),
        **_settings("the optimizer", optimizer),
        **{
            k: x
            for i, loss in enumerate(losses, 1)
            for k, x in _settings(f"loss {i}", loss).items()
        },
    }
    if is_a(schedule := getattr(optimizer, "_learning_rate", None), "LearningRateSchedule"):
        run.update(_settings("the schedule", schedule))
    layers = list(model._flatten_layers())
    if model.built:
        run["the model"] = digest(list(filter(None, map(_layer, layers))))
    if optimizer.iterations.numpy():  # trained in this process, so its start is no longer known
        run.pop(RATE, None)
    else:
        encoders = [layer.network.encoder for layer in layers if is_a(layer, "PretrainedModel")]
        vectors = [x.numpy() for each in encoders for x in each.weights if len(x.shape) == 1]
        run["the pretrained weights"] = digest(list(map(_checksum, vectors)))
    return json.loads(json.dumps(run))


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A part that only one of them knows, such as a setting of a newer Keras, is no change."""
    return [
        _OF_DIGESTS.get(name) or f"{name} was {before[name]}, and now is {value}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]


def skipped(data: Any) -> int | None:
    """How much a tf.data pipeline skips, in batches or in examples. None for other data."""
    counts = [
        each.recipe.skip
        if isinstance(each, Batches)
        else is_a(each, "_SkipDataset") and each._count
        for each in lineage(data)
    ]
    return sum(map(int, counts)) if counts else None


def _settings(title: str, thing: Any) -> dict[str, Any]:
    kind = thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)
    config = {}
    with contextlib.suppress(AttributeError, NotImplementedError):
        config = thing.get_config()
    plain = {
        f"{title}'s {name}": value.item() if isinstance(value, np.generic) else value
        for name, value in config.items()
        if isinstance(value, int | float | str | np.generic | None) and name not in _INCIDENTAL
    }
    return {title: kind, **plain}


def _layer(layer: Any) -> list[str]:
    """What the shapes of its weights, which every checkpoint has, do not tell."""
    if is_a(layer, "PretrainedModel"):
        return [digest(layer.architecture.spec.config), layer.task, str(layer.seed), *layer.labels]
    values = (getattr(layer, name, None) for name in ("rate", "dropout", "activation"))
    named = (getattr(value, "__name__", value) for value in values)
    return [str(value) for value in named if isinstance(value, float | str)]


def _batch_sizes(data: Any) -> int | list[int] | None:
    owners = (each.recipe if isinstance(each, Batches) else each for each in lineage(data))
    sizes = (getattr(each, "batch_size", getattr(each, "_batch_size", None)) for each in owners)
    found = [int(size) for size in sizes if size is not None]
    return found[0] if len(found) == 1 else found or None


def _data(fit: Fit) -> Iterator[Any]:
    """What can be told without reading a batch, which would move a shuffle on."""
    arrays = tf.nest.flatten([fit["x"], fit["y"], fit["sample_weight"]])
    for dataset in lineage(fit["x"]):
        arrays += getattr(dataset, "_tensors", ())  # its arrays, or the names of its files
        if isinstance(dataset, Batches):
            recipe = dataset.recipe
            yield recipe.source.fingerprint(), recipe.classes, recipe.shuffle and [recipe.seed]
    for array in arrays:
        is_plain_tensor = isinstance(array, tf.Tensor) and array.dtype.is_numpy_compatible
        if is_plain_tensor or is_a(array, "ndarray", "ArrayImpl", "DataFrame", "Series"):
            yield _checksum(np.asarray(array))


def _checksum(array: np.ndarray) -> int:
    if array.dtype == object:  # a file system lists names in any order
        return sum(zlib.crc32(repr(item).encode()) for item in array.flat)
    return zlib.crc32(array.ravel().view(np.uint8).data)

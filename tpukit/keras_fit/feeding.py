"""Vets the data that a `PretrainedModel` is given to fit, evaluate or predict."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpukit.errors import UsageError
from tpukit.keras_fit import class_names, token_checks
from tpukit.keras_fit.batches import Batches, lineage
from tpukit.models.spec import ModelSpec

_ROWS_AT_ONCE = 4096


def vetted(data: Any, model: Any, method: str) -> Any:
    """`data` with its tokens checked on the host, which can say what is wrong as a TPU cannot."""
    if isinstance(data, Batches):
        data = data.suited_to(model, method)
    else:
        for origin in lineage(data):
            if isinstance(origin, Batches):
                _check_origin(origin, model, method)
    return _with_checked_tokens(data, model.architecture.spec)


def _check_origin(origin: Batches, model: Any, method: str) -> None:
    """A dataset that was made from `origin` cannot be made again in another order."""
    recipe, examples = origin.recipe, origin.recipe.source.examples
    if method == "predict":
        origin.check_order_is_known()
    elif len(origin.classes) <= len(model.labels):  # or a `map` has merged some, under its own ids
        classes = origin.classes_for(model, method)
        if recipe.ids(classes) != recipe.ids(origin.classes):
            raise class_names.mismatch(classes, origin.classes)

    drops = recipe.drop_remainder and (examples is None or examples % recipe.batch_size)
    faults = {
        "shuffle=False": recipe.shuffle and method == "predict",
        "repeat=False": recipe.repeat,
        "drop_remainder=False": drops and not recipe.repeat,
    }
    if method != "fit" and (remedies := [remedy for remedy, found in faults.items() if found]):
        raise UsageError(
            f"{method} must take each example once and in order, and this dataset was made from a "
            f"tpukit.dataset for training. Give that {' and '.join(remedies)}."
        )


def _with_checked_tokens(data: Any, spec: ModelSpec) -> Any:
    def check(inputs: Any) -> None:
        token_checks.check(*token_checks.tokens_of(inputs), spec)

    @tf.autograph.experimental.do_not_convert
    def checked(*parts: Any) -> Any:
        batch = parts if len(parts) > 1 else parts[0]
        check(keras.utils.unpack_x_y_sample_weight(batch)[0])
        return batch

    if isinstance(data, tf.data.Dataset):
        return data.map(checked)
    arrays = tf.nest.flatten(data)
    if arrays and all(isinstance(array, np.ndarray | tf.Tensor) for array in arrays):
        for start in range(0, len(arrays[0]), _ROWS_AT_ONCE):
            rows = [array[start : start + _ROWS_AT_ONCE] for array in arrays]
            check(tf.nest.pack_sequence_as(data, rows))
    return data

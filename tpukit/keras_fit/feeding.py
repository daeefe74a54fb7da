"""Vets the data that a `PretrainedModel` is given to fit, evaluate or predict."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpukit.keras_fit import token_checks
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
                origin.check_derived(model, method)
    return _with_checked_tokens(data, model.architecture.spec)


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

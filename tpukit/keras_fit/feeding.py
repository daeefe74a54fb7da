"""Vets the data that a `PretrainedModel` is given to fit, evaluate or predict."""

from typing import Any

import keras
import numpy as np

from tpukit.keras_fit import token_checks
from tpukit.keras_fit.batches import Batches, lineage
from tpukit.models.spec import ModelSpec

_ROWS_AT_ONCE = 4096


def vetted(data: Any, model: Any, method: str) -> Any:
    """`data` as `method` should read it."""
    if isinstance(data, Batches):
        data = data.suited_to(model, method)
    else:
        for origin in lineage(data):
            if isinstance(origin, Batches):
                origin.check_derived(model, method)
    _check_arrays(data, model.architecture.spec)
    return data


def _check_arrays(data: Any, spec: ModelSpec) -> None:
    """Before the first update is made. Other data is checked batch by batch."""
    arrays = keras.tree.flatten(data)
    if arrays and all(isinstance(x, np.ndarray) or keras.ops.is_tensor(x) for x in arrays):
        named = token_checks.named(data)
        for start in range(0, len(arrays[0]), _ROWS_AT_ONCE):
            rows = {name: x[start : start + _ROWS_AT_ONCE] for name, x in named.items()}
            token_checks.check(token_checks.tokens_of(rows), spec)

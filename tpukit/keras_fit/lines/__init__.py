"""A line is one Keras on one backend: Keras 3 on TensorFlow or on JAX, or tf_keras.

Accumulating, recomputing, resuming and counting are each written once, over a `Line`.
"""

from typing import Any

import keras

from tpukit.devices import backends
from tpukit.errors import UsageError
from tpukit.keras_fit.calls import is_a
from tpukit.keras_fit.lines.base import Line

__all__ = ["Line", "line_of"]


def line_of(model: Any) -> Line:
    """Imports only what `model` runs on, since the rest need not be installed."""
    if isinstance(model, keras.Layer):
        if keras.backend.backend() == "jax":
            from tpukit.keras_fit.lines.on_jax import Keras3OnJax

            return Keras3OnJax(model)
        from tpukit.keras_fit.lines.on_tensorflow import Keras3OnTensorFlow

        return Keras3OnTensorFlow(model)
    if not is_a(model, "Layer"):
        raise UsageError(f"A {type(model).__name__} is not a Keras model.")
    backends.require_tensorflow("A model of tf_keras")
    from tpukit.keras_fit.legacy import hugging_face, tf_keras

    is_theirs = is_a(model, "TFPreTrainedModel")
    return hugging_face.HuggingFace(model) if is_theirs else tf_keras.TfKeras(model)

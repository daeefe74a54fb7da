import keras
import pytest

import tpukit
from tpukit.errors import UsageError


def test_what_needs_tensorflow_says_how_to_get_it():
    model = keras.Sequential([keras.layers.Dense(1)])
    for call in (
        tpukit.connect,
        lambda: tpukit.accumulate(model, 1),
        lambda: tpukit.recompute(model),
        lambda: tpukit.dataset("train-*", 1),
        lambda: tpukit.from_pretrained("model"),
        lambda: tpukit.callbacks.Throughput().set_model(model),
    ):
        with pytest.raises(UsageError, match="export KERAS_BACKEND=tensorflow"):
            call()

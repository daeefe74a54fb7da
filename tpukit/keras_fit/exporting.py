"""Exports a model that runs on JAX from a new process, in which Keras runs on TensorFlow.

Keras would wrap JAX's own program, which only a newer TensorFlow than the last for TPUs can read.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras

from tpukit.devices import backends
from tpukit.errors import TpukitError


def on_tensorflow(model: keras.Model, *arguments: Any, **options: Any) -> None:
    """Takes the arguments of `model.export`."""
    settings = {backends.VARIABLE: "tensorflow", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment = {**os.environ, **settings, "CUDA_VISIBLE_DEVICES": "-1"}
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := str(Path(folder, "model.keras")))
        request = pickle.dumps((file, arguments, options))
        done = subprocess.run([sys.executable, "-m", __name__], input=request, env=environment)
    if done.returncode:
        raise TpukitError("TensorFlow could not export the model. Its message is above.")


if __name__ == "__main__":
    from tpukit.keras_fit.keras_model import PretrainedModel

    file, arguments, options = pickle.load(sys.stdin.buffer)
    loaded = keras.saving.load_model(file, {PretrainedModel.__name__: PretrainedModel})
    loaded.export(*arguments, **options)

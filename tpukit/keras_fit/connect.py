"""Finds the devices, and returns a distribution strategy for them."""

import atexit
import contextlib
import importlib
import importlib.util
import os
import sys
from typing import Any

from tpukit.config import Config
from tpukit.devices import backends, startup
from tpukit.errors import UsageError
from tpukit.jobs import device as devices

_connection = contextlib.ExitStack()  # a script's lasts until its next one, or its end
atexit.register(_connection.close)


def connect(
    device: str = "auto",
    *,
    precision: str | None = None,
    tpu: str | None = None,
    backend: str = "auto",
) -> Any:
    """Call this before anything imports TensorFlow or Keras, and build the model in its `scope()`.

    Returns a `tf.distribute.Strategy` or, on JAX, a `keras.distribution.DataParallel`.

    Args:
        device: "auto", "tpu", "gpu", "cpu", or "cpu:N" for N logical replicas.
        precision: "auto", "float32", "bfloat16" or "float16". If given, it sets the dtype policy
            of Keras 3 and of tf_keras. "auto" is the fastest that the device computes natively.
        tpu: A pod: its workers, as grpc://IP:8470,..., or its name.
        backend: "tensorflow", "jax", or "auto" to choose as `tpukit.train` does.
    """
    config = Config.from_options(
        backend=backend, device=device, tpu=tpu, precision=precision or "auto"
    )
    mechanics = config.mechanics
    on_jax = backends.settle(mechanics) == "jax"
    if not on_jax and "tensorflow" in sys.modules and mechanics.device in ("auto", "tpu"):
        _check_not_too_late(tpu)
    _connection.close()
    engine: Any = _connection.enter_context(devices.connected(config))
    if precision:
        dtype = engine.accelerator.precision if precision == "auto" else mechanics.precision
        for line in filter(importlib.util.find_spec, ("keras", "tf_keras")):
            policy = dtype if dtype == "float32" else f"mixed_{dtype}"
            importlib.import_module(line).mixed_precision.set_global_policy(policy)
    return _distribute(engine) if on_jax else engine.strategy


def _distribute(engine: Any) -> Any:
    from tpukit.keras_fit.distribution import Replicas

    if engine.accelerator.hosts > 1:
        raise UsageError("On JAX, connect() is for one host. `tpukit.train` runs on several.")
    replicas = Replicas(engine.mesh)
    replicas.install()
    return replicas


def _check_not_too_late(pod: str | None) -> None:
    plugin = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
    unset = plugin in startup.tpu_variables(pod) and plugin not in os.environ
    if unset and not sys.modules["tensorflow"].config.list_physical_devices("TPU"):
        raise UsageError(
            "TensorFlow was imported before tpukit.connect(), too early to find this machine's "
            "TPU. Call connect() above the imports of tensorflow, keras and transformers."
        )

"""Finds the devices, and returns a distribution strategy for them."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from tpukit.config import Config
from tpukit.devices import backends, startup
from tpukit.errors import UsageError
from tpukit.jobs import device as devices

if TYPE_CHECKING:
    import tensorflow as tf


def connect(
    device: str = "auto", *, precision: str | None = None, tpu: str | None = None
) -> tf.distribute.Strategy:
    """On a TPU VM, call this before anything imports TensorFlow.

    Args:
        device: "auto", "tpu", "gpu", "cpu", or "cpu:N" for N logical replicas.
        precision: "auto", "float32", "bfloat16" or "float16". If given, it sets the dtype policy
            of Keras 3 and of tf_keras. "auto" is the fastest that the device computes natively.
        tpu: A pod: its workers, as grpc://IP:8470,..., or its name.
    """
    backends.require_tensorflow("tpukit.connect")
    config = Config.from_options(
        backend="tensorflow", device=device, tpu=tpu, precision=precision or "auto"
    )
    mechanics = config.mechanics
    if "tensorflow" in sys.modules and mechanics.device in ("auto", "tpu"):
        _check_not_too_late(tpu)
    engine = devices.connect(config)
    if precision:
        dtype = engine.accelerator.precision if precision == "auto" else mechanics.precision
        for line in filter(importlib.util.find_spec, ("keras", "tf_keras")):
            policy = dtype if dtype == "float32" else f"mixed_{dtype}"
            importlib.import_module(line).mixed_precision.set_global_policy(policy)
    return engine.strategy  # type: ignore[attr-defined]


def _check_not_too_late(pod: str | None) -> None:
    plugin = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
    unset = plugin in startup.tpu_variables(pod) and plugin not in os.environ
    if unset and not sys.modules["tensorflow"].config.list_physical_devices("TPU"):
        raise UsageError(
            "TensorFlow was imported before tpukit.connect(), too early to find this machine's "
            "TPU. Call connect() above the imports of tensorflow, keras and transformers."
        )

"""Starts TensorFlow as on a TPU VM whose libtpu is missing, and runs a step as far as it goes."""

import contextlib
import os
import sys
import types

from tpukit.devices import host, startup

host.tpu_generation = lambda: "v3"
sys.modules["libtpu"] = types.SimpleNamespace(get_library_path=lambda: sys.argv[1])
startup.set_variables(None)
del os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"]  # there is no plugin to load
host.tpu_generation = lambda: None
startup.load_tensorflow()

import tensorflow as tf  # noqa: E402

from tests.tpu_harness import tpu_strategy  # noqa: E402
from tpukit.engines.tensorflow.engine import sum_over_replicas  # noqa: E402

with contextlib.suppress(tf.errors.OpError):  # the bridge runs before the chips are looked for
    sum_over_replicas(tpu_strategy())()

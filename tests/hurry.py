"""Spares the frameworks work that only pays on a real model.

A tiny model takes far longer to trace and compile than to run.
"""

import os
from unittest import mock

_XLA = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


def tracing():
    """TensorFlow notes the Python stack of every op that it traces. One stack now does for all."""
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack
    tf.debugging.disable_traceback_filtering()


def compiling():
    """Call it before anything is compiled. With XLA_FLAGS set, even empty, it does nothing."""
    if os.environ.setdefault("XLA_FLAGS", _XLA) != _XLA or os.environ.get("KERAS_BACKEND") != "jax":
        return
    import jax
    from jaxlib import xla_client

    # An XLA aborts on a flag that it does not know, as TensorFlow's does not know this one.
    # JAX's reads its flags once, here.
    if jax.__version_info__ < (0, 11):
        with mock.patch.dict(os.environ, XLA_FLAGS=f"{_XLA} --xla_cpu_use_fusion_emitters=false"):
            xla_client.CompileOptions()

"""Starts XLA for the CPU, with the flags that suit the small kernels between matmuls."""

import functools
import os

import tensorflow as tf

from tpukit.devices import startup

# The first keeps a sum in the loop that makes its terms, and the second selects the runtime that
# vectorises such loops. Together they halve the kernels' time. Later versions refuse the second.
_FLAGS = "--xla_disable_hlo_passes=tree_reduction_rewriter --xla_cpu_use_thunk_runtime=false"


@functools.cache
def start() -> bool:
    """Returns whether this TensorFlow can compile for the CPU, which tensorflow-tpu cannot.

    XLA reads its flags once, at its first use. After that no other program should see them.
    """
    given = os.environ.get("XLA_FLAGS", "")
    if tf.__version__.startswith("2.19."):
        os.environ["XLA_FLAGS"] = f"{_FLAGS} {given}"
    try:
        with tf.init_scope(), tf.device("CPU:0"), startup.quietly():
            return _compiles()
    finally:
        os.environ["XLA_FLAGS"] = given


def _compiles() -> bool:
    try:
        tf.function(tf.negative, jit_compile=True)(tf.ones(1))
    except tf.errors.OpError:
        return False
    return True

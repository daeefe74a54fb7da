"""Whether this TensorFlow can compile for the CPU, which tensorflow-tpu cannot."""

import functools

import tensorflow as tf

from tpukit.devices import startup


@functools.cache
def works() -> bool:
    try:
        with tf.init_scope(), tf.device("CPU:0"), startup.quietly():
            tf.function(tf.negative, jit_compile=True)(tf.ones(1))
    except tf.errors.OpError:
        return False
    return True

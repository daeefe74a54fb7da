"""Attention and its hand-written backward pass, against the plain one and its gradient."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tpukit.engines.tensorflow.compilers import ByKernel, OpByOp, WithinXla
from tpukit.models import kernels, noise
from tpukit.models.attention import attend
from tpukit.models.mode import Mode

KEYS = tf.constant([[1] * 7 + [2] * 5 + [0] * 4, [3] * 15 + [4]])
QUERIES = tf.constant([[1, 2, 2, 0], [3, 3, 4, 4]])


def plain(query, key, value, examples, words, rate, mode):
    visible = examples[0][:, None, :, None] == examples[1][:, None, None, :]
    scores = tf.matmul(query, key, transpose_b=True) / np.sqrt(query.shape[-1])
    weights = tf.nn.softmax(tf.where(visible, scores, -np.inf))
    return tf.transpose(kernels.dropout(weights, *words, rate) @ value, [0, 2, 1, 3])


def both_ways(function, rate, mode, dtype="float32"):
    random = np.random.default_rng(0)
    shapes = (2, 3, 4, 8), (2, 3, 16, 8), (2, 3, 16, 8), (2, 4, 3, 8)
    *inputs, upstream = (tf.cast(random.normal(size=shape), dtype) for shape in shapes)
    table = noise.words(tf.constant([1, 2]), 0, 7, 16)
    words = tf.reshape(table[:6, :4], [2, 3, 4]), table[6]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = function(*inputs, (QUERIES, KEYS), words, rate, mode)
    return [output, *tape.gradient(output, inputs, upstream)]


@pytest.mark.parametrize("rate", [0.0, 0.4])
@pytest.mark.parametrize("recompute", ["none", "attention"])
@pytest.mark.parametrize("compiler", [OpByOp, ByKernel, WithinXla])
def test_output_and_gradients_equal_the_plain_ones(rate, recompute, compiler):
    mode = Mode(compiler(), None, recompute)
    run = functools.partial(both_ways, attend, rate, mode)
    found = tf.function(run, jit_compile=compiler is WithinXla, autograph=False)()
    for ours, expected in zip(found, both_ways(plain, rate, mode), strict=True):
        np.testing.assert_allclose(ours, expected, atol=3e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.02), ("float16", 0.003)])
def test_dropped_weights_stay_out_of_16_bit_results(dtype, tolerance):
    found, expected = both_ways(attend, 0.4, Mode(OpByOp()), dtype), both_ways(plain, 0.4, None)
    for ours, exact in zip(found, expected, strict=True):
        assert np.linalg.norm(tf.cast(ours, "float32") - exact) < tolerance * np.linalg.norm(exact)

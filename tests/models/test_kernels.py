"""Compiled kernels, with their own gradients and folded sums, against the same ones op by op."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tpukit.engines.tensorflow.compilers import ByKernel, OpByOp, WithinXla
from tpukit.models import kernels, noise
from tpukit.models.mode import Mode

RANDOM = np.random.default_rng(0)


def normal(*shape, mean=0.0):
    return tf.constant(RANDOM.normal(mean, size=shape), tf.float32)


def both_ways(mode, kernel, floats, words, constants):
    if kernel in (kernels.norm, kernels.add_and_norm):
        constants = {**constants, "parts": mode.compiler.parts}
    run = mode.run if kernel in (kernels.split_heads, kernels.rotate) else mode.apply
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = tf.nest.flatten(run(kernel, *floats, *words, **constants))
    return [*outputs, *tape.gradient(outputs, floats, [tf.sin(5 * x) for x in outputs])]


@pytest.mark.parametrize("compiler", [ByKernel, WithinXla])
@pytest.mark.parametrize(
    ("places", "width"),
    [pytest.param(8, 48, id="folded"), pytest.param(5, 12, id="odd sizes", marks=pytest.mark.slow)],
)
def test_results_and_gradients_equal_the_plain_ones(compiler, places, width):
    x, residual = normal(3, places, width), normal(3, places, width, mean=2)
    bias, gamma, beta = (normal(width) for _ in range(3))
    table = noise.words(tf.constant([1, 2]), 0, 4, 64)
    dropping = (table[:3, :places], table[3]), {"epsilon": 1e-12, "rate": 0.2}
    angles = normal(3, places, width // 12), normal(3, places, width // 12)
    for case in (
        (kernels.add_and_norm, [x, bias, residual, gamma, beta], *dropping),
        (kernels.activate, [x, bias], (), {"name": "gelu"}),
        (kernels.split_heads, [x, bias], (), {"heads": 2, "size": width // 6}),
        (kernels.rotate, [normal(3, 2, places, width // 6)], angles, {}),
        (kernels.norm, [residual, gamma], [None], {"epsilon": 1e-5, "dtype": "float32"}),
        (kernels.gate, [x], (None, *dropping[0]), {"name": "gelu", "rate": 0.2}),
    ):
        run = functools.partial(both_ways, Mode(compiler()), *case)
        found = tf.function(run, jit_compile=compiler is WithinXla, autograph=False)()
        for ours, expected in zip(found, both_ways(Mode(OpByOp()), *case), strict=True):
            assert np.linalg.norm(ours - expected) < 1e-5 * np.linalg.norm(expected)

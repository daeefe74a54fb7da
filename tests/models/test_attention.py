"""Attention by each route, with its hand-written backward pass, against the plain one."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tpukit.engines.tensorflow.compilers import ByKernel, OpByOp, WithinXla
from tpukit.models import attention, kernels, noise
from tpukit.models.attention import attend, band, blocks
from tpukit.models.mode import Mode

KEYS = tf.constant([[1] * 19 + [2] * 13 + [0] * 8, [3] * 7 + [4] * 26 + [5] + [0] * 6])
PICKS = tf.constant([[0, 3, 18, 19, 20, 21, 22, 25, 31, 39], [0, 6, 7, 9, 10, 11, 12, 20, 32, 33]])


def plain(query, key, value, examples, words, rate, mode, picks=None, window=None):
    places = tf.range(40)[None] if picks is None else picks
    near = abs(places[:, None, :, None] - tf.range(40)) <= (window or 40)
    visible = near & (examples[0][:, None, :, None] == examples[1][:, None, None, :])
    scores = tf.matmul(query, key, transpose_b=True) / np.sqrt(query.shape[-1])
    weights = tf.nn.softmax(tf.where(visible, scores, -np.inf))
    return tf.transpose(kernels.dropout(weights, *words, rate) @ value, [0, 2, 1, 3])


def both_ways(function, rate, mode, dtype="float32", picks=PICKS, **options):
    """What comes of the padding means nothing, so it is left out."""
    askers = KEYS if picks is None else tf.gather(KEYS, picks, batch_dims=1)
    random, queries = np.random.default_rng(0), askers.shape[1]
    shapes = (2, 3, queries, 8), (2, 3, 40, 8), (2, 3, 40, 8), (2, queries, 3, 8)
    *inputs, upstream = (tf.cast(random.normal(size=shape), dtype) for shape in shapes)
    table = noise.words(tf.constant([1, 2]), 0, 7, 40)
    words = tf.reshape(table[:6, :queries], [2, 3, queries]), table[6]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = function(*inputs, (askers, KEYS), words, rate, mode, picks=picks, **options)
        output *= tf.cast(askers > 0, dtype)[..., None, None]
    return [output, *tape.gradient(output, inputs, upstream)]


def check(rate, mode, **options):
    run = functools.partial(both_ways, attend, rate, mode, **options)
    found = tf.function(run, jit_compile=isinstance(mode.compiler, WithinXla), autograph=False)()
    for ours, expected in zip(found, both_ways(plain, rate, mode, **options), strict=True):
        np.testing.assert_allclose(ours, expected, atol=5e-6)


@pytest.mark.parametrize(("rate", "recompute"), [(0, "none"), (0.4, "none"), (0.4, "attention")])
@pytest.mark.parametrize("compiler", [OpByOp, ByKernel, WithinXla])
def test_output_and_gradients_equal_the_plain_ones(rate, recompute, compiler):
    check(rate, Mode(compiler(), None, recompute), window=5)


@pytest.mark.parametrize(
    ("compiler", "window"), [(OpByOp, 1), (OpByOp, 6), (OpByOp, 7), (ByKernel, 4), (WithinXla, 3)]
)
def test_a_band_equals_the_masked_whole(compiler, window):
    assert band.pays(40, window) == (window < 7)
    check(0.0, Mode(compiler()), picks=None, window=window)


def test_a_band_has_the_gradient_of_what_it_dropped():
    """Its masks are not those of the whole. The output is linear in the values, which tests it."""
    mode, random = Mode(OpByOp()), np.random.default_rng(0)
    output, *_, for_value = both_ways(attend, 0.4, mode, picks=None, window=3)
    _, _, value = random.normal(size=(3, 2, 3, 40, 8))
    upstream = random.normal(size=(2, 40, 3, 8))
    assert np.sum(output * upstream) == pytest.approx(np.sum(for_value * value), abs=1e-3)
    assert np.abs(output - both_ways(attend, 0, mode, picks=None, window=3)[0]).max() > 0.1


@pytest.mark.parametrize(
    ("compiler", "options"),
    [
        (WithinXla(), {"picks": None}),
        (OpByOp(), {"window": 9}),
        (OpByOp(compact=True), {"window": 9}),
        (ByKernel(compact=True), {"picks": None}),
    ],
)
def test_blocks_equal_the_whole(monkeypatch, compiler, options):
    monkeypatch.setattr(attention, "LONGEST_WHOLE", 32)
    monkeypatch.setattr(blocks, "SIZE", 6)
    monkeypatch.setattr(blocks, "_SIZE_WITH_ANY_SHAPE", 8)
    check(0.4, Mode(compiler), **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.02), ("float16", 0.003)])
def test_dropped_weights_stay_out_of_16_bit_results(dtype, tolerance):
    found, expected = both_ways(attend, 0.4, Mode(OpByOp()), dtype), both_ways(plain, 0.4, None)
    for ours, exact in zip(found, expected, strict=True):
        assert np.linalg.norm(tf.cast(ours, "float32") - exact) < tolerance * np.linalg.norm(exact)

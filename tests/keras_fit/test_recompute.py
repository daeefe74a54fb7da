import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tpukit
from tests.keras_fit import blocks, cases
from tools.bench.xla_memory import buffer_bytes
from tpukit.engines.tensorflow.recompute import recomputed
from tpukit.errors import UsageError

pytestmark = [
    pytest.mark.optimised,  # which could merge the second run with the first
    pytest.mark.filterwarnings("ignore:`shuffle=True`"),
]

MODES = {
    "eager": lambda function: function,
    "graph": functools.partial(tf.function, autograph=False),
    "xla": functools.partial(tf.function, jit_compile=True),
}


encoder = functools.partial(blocks.encoder, keras)


def gradients(model, ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(ids, training=True)))
    return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))


@pytest.mark.parametrize("mode", MODES)
def test_the_second_run_drops_what_the_first_did(mode):
    blocks.check_masks_repeat(keras, MODES[mode])


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["full", "attention"])
def test_gradients_equal_the_plain_ones_with_dropout_and_masks(policy):
    expected = MODES["graph"](gradients)(encoder(2), cases.IDS)
    found = MODES["graph"](gradients)(tpukit.recompute(encoder(2), policy), cases.IDS)
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-6)


def test_it_saves_memory_and_none_undoes_it():
    model, ids = encoder(4), tf.ones([2, 128], tf.int32)

    def needed(policy):
        tpukit.recompute(model, policy)
        return buffer_bytes(tf.function(lambda x: gradients(model, x), jit_compile=True), ids)

    assert needed("full") < needed("none") / 2


@pytest.mark.both_engines
@pytest.mark.parametrize("policy", ["full", pytest.param("attention", marks=pytest.mark.slow)])
def test_fit_makes_the_plain_updates_with_dropout_and_masks(policy):
    def build(keras):
        model = encoder(1)
        model.compile(keras.optimizers.SGD(0.1), cases.entropy(keras))
        return model

    case = cases.Case(build, (cases.IDS, cases.TAGS), static=True)
    case.check(keras, 1, lambda model: tpukit.recompute(model, policy, model.layers[1:]))


@pytest.mark.both_engines
@pytest.mark.slow
def test_a_loss_that_is_added_within_a_block_counts_once():
    def build(keras):
        inner = cases.convnet(keras, regularised=True)
        model = keras.Sequential([keras.Input(cases.IMAGES.shape[1:]), inner])
        model.compile(keras.optimizers.SGD(0.1), cases.entropy(keras))
        return model

    def change(model):
        tpukit.recompute(tpukit.accumulate(model, 2), layers=model.layers)

    cases.Case(build, (cases.IMAGES, cases.CLASS), static=True).check(keras, 2, change)


@pytest.mark.both_engines
def test_moving_statistics_take_each_batch_once():
    blocks.check_statistics_move_once(keras)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_randomness_that_cannot_be_repeated_is_refused(mode):
    noise = keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.5), name="noise")
    model = keras.Sequential([keras.Input([6]), keras.layers.Dense(8), noise])
    tpukit.recompute(model, layers=[noise])
    with pytest.raises(UsageError, match="cannot run noise a second time"):
        MODES[mode](gradients)(model, tf.ones([4, 6]))


def test_what_cannot_be_found_is_asked_for():
    model = cases.convnet(keras)
    with pytest.raises(UsageError, match=r"no repeated blocks.*layers="):
        tpukit.recompute(model)
    with pytest.raises(UsageError, match="must be layers of"):
        tpukit.recompute(model, layers=[keras.layers.Dense(1)])
    with pytest.raises(UsageError, match="none, attention, full"):
        tpukit.recompute(model, "some")


def test_no_weight_is_updated_before_the_second_run_has_read_it():
    """A scale's own gradient does not need the scale, so nothing else would hold its update."""
    scale, reads = tf.Variable([2.0, 3.0]), []

    @tf.function(autograph=False)
    def trace(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = recomputed(lambda x: scale * x, x)
        for gradient in tape.gradient(y, [x, scale]):
            reads.append({op for op in ancestors(gradient.op) if op.type == "ReadVariableOp"})

    trace(tf.ones(2))
    for_input, for_scale = reads
    assert for_input
    assert for_input <= for_scale


def ancestors(op):
    before = [*(x.op for x in op.inputs), *op.control_inputs]
    return {*before, *(older for each in before for older in ancestors(each))}

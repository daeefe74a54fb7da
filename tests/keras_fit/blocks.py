"""Checks of recompute that either Keras line can run."""

import numpy as np
import tensorflow as tf

import tpukit
from tests.keras_fit import cases


def encoder(keras, depth):
    """Keras 3's layers, with dropout and a mask."""

    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.attention = keras.layers.MultiHeadAttention(4, 4, dropout=0.3, seed=1)
            self.dense = keras.layers.Dense(16, "tanh")
            self.dropout = keras.layers.Dropout(0.3, seed=2)
            self.supports_masking = True

        def call(self, x, training=None):
            return x + self.dropout(self.dense(self.attention(x, x)), training=training)

    words = keras.layers.Embedding(cases.WORDS, 16, mask_zero=True)
    model = keras.Sequential([words, *(Block() for _ in range(depth))])
    model(cases.IDS)
    cases.set_weights(model)
    return model


def scalers(keras):
    """Output = input * masks * scales, so the output tells what each gradient must be."""

    class Scaler(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.dropout = (
                keras.layers.Dense(64, use_bias=False),
                keras.layers.Dropout(0.5),
            )

        def call(self, x):  # not told of `training`, which its dropout still has to learn
            return self.dropout(self.dense(x))

    model = keras.Sequential([keras.Input([64]), Scaler(), Scaler()])
    for kernel in model.trainable_weights:
        kernel.assign(np.eye(64, dtype="float32"))
    return model


def check_masks_repeat(keras, wrap):
    model = tpukit.recompute(scalers(keras))

    @wrap
    def step():
        with tf.GradientTape() as tape:
            output = model(tf.ones([8, 64]), training=True)
        return output, tape.gradient(output, model.trainable_weights)

    output, gradients = step()
    assert 0.1 < np.mean(output.numpy() > 0) < 0.4
    for gradient in gradients:
        np.testing.assert_allclose(np.diag(gradient), np.sum(output, axis=0), rtol=1e-5)
    assert not np.array_equal(step()[0], output)


def check_masks_differ(keras, change=lambda model: model):
    """A weight's gradient counts the examples that kept its input: here, 0 to 4 of them."""
    with cases.replicas(2).scope():
        layers = [keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(1, use_bias=False)]
        model = keras.Sequential([keras.Input([256]), *layers])
        model.compile(keras.optimizers.SGD(1.0), "mae")
    model.set_weights([np.zeros((256, 1))])
    change(tpukit.accumulate(model, 1)).fit(np.ones((4, 256)), np.ones((4, 1)), 4, verbose=0)
    assert set(2 * model.get_weights()[0].ravel()) == {0, 1, 2, 3, 4}


def check_statistics_move_once(keras):
    def build():
        def block():
            return keras.Sequential([keras.layers.Dense(4), keras.layers.BatchNormalization()])

        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([4]), block(), block()])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    x = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
    plain, recomputing = build(), tpukit.recompute(build())
    for model in (plain, recomputing):
        model.train_on_batch(x, x)
    for found, expected in zip(recomputing.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)

"""Small training runs that either Keras line can make, plainly and in micro-batches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras as keras3
import numpy as np
import tensorflow as tf

import tpukit

EXAMPLES, BATCH, LENGTH, CLASSES, WORDS = 35, 16, 6, 3, 20  # the last batch has 3

_random = np.random.default_rng(0)
IMAGES = _random.normal(size=(EXAMPLES, 6, 6, 2)).astype("float32")
CLASS = _random.integers(CLASSES, size=EXAMPLES).astype("int32")
SCORE = _random.normal(size=(EXAMPLES, 1)).astype("float32")
WEIGHT = _random.uniform(0.1, 3, size=EXAMPLES).astype("float32")
REAL = np.arange(LENGTH) < _random.integers(1, LENGTH + 1, size=(EXAMPLES, 1))
IDS = (_random.integers(1, WORDS, size=REAL.shape) * REAL).astype("int32")
TAGS = _random.integers(CLASSES, size=REAL.shape).astype("int32")
SOME_TAGS = np.where(REAL & (_random.random(REAL.shape) < 0.6), TAGS, -100).astype("int32")
SOME_TAGS[2:8] = -100  # whole micro-batches without a label


ON_JAX = keras3.backend.backend() == "jax"


def replicas(number):
    if not ON_JAX:
        return _strategy(number)
    keras3.distribution.set_distribution(None)
    return tpukit.connect(f"cpu:{number}") if number > 1 else _strategy(1)


@functools.cache
def _strategy(number):
    if number == 1:
        return tf.distribute.get_strategy()
    devices = [f"CPU:{index}" for index in range(number)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def set_weights(model):
    random = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(random.normal(scale=0.3, size=weight.shape).astype("float32"))


@dataclasses.dataclass
class Case:
    """`build(keras)` returns a compiled model."""

    build: Callable[[Any], Any]
    data: Any
    fit: dict[str, Any] = dataclasses.field(default_factory=dict)
    static: bool = False
    tolerance: float = 1e-5

    def run(self, keras, number=1, change=lambda model: model):
        with replicas(number).scope():
            model = self.build(keras)
        set_weights(model)
        before = model.get_weights()
        change(model)
        batches = tf.data.Dataset.from_tensor_slices(self.data).batch(BATCH, self.static)
        history = model.fit(batches, verbose=0, shuffle=False, **self.fit).history
        return [new - old for new, old in zip(model.get_weights(), before, strict=True)], history

    def check(self, keras, number=2, change=lambda model: tpukit.accumulate(model, 2)):
        """The updates and the logs equal those of plain `fit` on one device."""
        expected, expected_logs = self.run(keras)
        found, logs = self.run(keras, number, change)
        expected, found = (np.concatenate([x.ravel() for x in xs]) for xs in (expected, found))
        assert np.linalg.norm(expected) > 1e-3
        assert np.linalg.norm(found - expected) < self.tolerance * np.linalg.norm(expected)
        assert logs.keys() == expected_logs.keys()
        for name, values in logs.items():
            np.testing.assert_allclose(values, expected_logs[name], 10 * self.tolerance, 1e-6, name)


def entropy(keras, **options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def convnet(keras, optimizer=None, loss=None, dtype=None, regularised=False, **compile_options):
    layers, l2 = keras.layers, keras.regularizers.L2(0.05) if regularised else None
    model = keras.Sequential(
        [
            keras.Input(IMAGES.shape[1:]),
            layers.Conv2D(3, 3, activation="tanh", kernel_regularizer=l2, dtype=dtype),
            layers.Flatten(dtype=dtype),
            layers.Dense(CLASSES, activity_regularizer=l2),
        ]
    )
    compile_options.setdefault("metrics", ["accuracy"])
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss or entropy(keras), **compile_options)
    return model


def two_headed(keras):
    """Each head divides by its own count: of labelled tokens, and of examples."""
    layers = keras.layers
    inputs = {
        "image": keras.Input(IMAGES.shape[1:], name="image"),
        "ids": keras.Input([LENGTH], dtype="int32", name="ids"),
    }
    picture = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3)(inputs["image"]))
    words = layers.Embedding(WORDS, 4)(inputs["ids"])
    mixed = layers.Add()([words, layers.RepeatVector(LENGTH)(picture)])
    outputs = {
        "tags": layers.Dense(CLASSES, name="tags")(mixed),
        "score": layers.Dense(1, name="score")(picture),
    }
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.SGD(0.1),
        {"tags": entropy(keras, ignore_class=-100), "score": "mse"},
        loss_weights={"tags": 2.0, "score": 0.5},
        metrics={"score": ["mae"]},
    )
    return model


def subclassed(keras, **compile_options):
    """Takes a tuple, masks its padding, and has a layer that the loss does not reach."""

    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = keras.layers.Embedding(WORDS, 2, mask_zero=True)
            self.convolve, self.add = keras.layers.Conv2D(2, [1, 6]), keras.layers.Add()
            self.unused, self.tags = keras.layers.Dense(1), keras.layers.Dense(CLASSES)

        def call(self, inputs):
            ids, image = inputs
            x = self.add([self.words(ids), self.convolve(image)[:, :, 0]])
            self.unused(x)
            return self.tags(x)

    model = Tagger()
    model((IDS[:1], IMAGES[:1]))
    model.compile(keras.optimizers.SGD(0.1, weight_decay=0.1), entropy(keras), **compile_options)
    return model


def _weighted(keras):
    optimizer = keras.optimizers.SGD(0.1, clipnorm=0.3)
    metrics = ["sparse_categorical_accuracy"]
    return convnet(keras, optimizer, regularised=True, weighted_metrics=metrics)


def _scaled(keras):
    optimizer = keras.optimizers.SGD(0.1, global_clipnorm=0.5)
    scaled = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=512.0)
    return convnet(keras, scaled, steps_per_execution=2)


def _reduced(reduction):
    def build(keras):
        return convnet(keras, keras.optimizers.SGD(0.01), entropy(keras, reduction=reduction))

    return Case(build, (IMAGES, CLASS), static=True)


CASES = {
    "sample weights, regularisers and a clip": Case(_weighted, (IMAGES, CLASS, WEIGHT)),
    "class weights, loss scaling, a global clip and steps per execution": Case(
        _scaled, (IMAGES, CLASS), {"class_weight": {0: 0.2, 1: 1.0, 2: 4.0}, "epochs": 2}
    ),
    "dicts, two outputs and ignored labels": Case(
        two_headed, ({"image": IMAGES, "ids": IDS}, {"tags": SOME_TAGS, "score": SCORE})
    ),
    "subclassed, a tuple and a mask": Case(subclassed, ((IDS, IMAGES), TAGS), static=True),
    "summed loss": _reduced("sum"),
    "unreduced loss": _reduced("none"),
}

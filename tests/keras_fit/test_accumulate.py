import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tpukit
from tests.keras_fit import blocks, cases
from tests.keras_fit.cases import CASES, CLASS, IDS, IMAGES, SOME_TAGS, WEIGHT, Case, convnet
from tpukit.errors import UsageError
from tpukit.keras_fit.lines import line_of
from tpukit.keras_fit.micro_batches import MicroBatches

pytestmark = [
    pytest.mark.filterwarnings("error::tpukit.InexactWarning"),
    pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:`shuffle=True`"),
]


@pytest.mark.both_engines
@pytest.mark.parametrize(
    "name",
    [x if "ignored" in x else pytest.param(x, marks=pytest.mark.slow_on_jax) for x in CASES],
)
def test_updates_and_logs_are_those_of_one_device(name):
    if cases.ON_JAX and name == "unreduced loss":
        pytest.skip("on JAX, plain fit cannot take the gradient of an unreduced loss")
    CASES[name].check(keras)


@pytest.mark.both_engines
@pytest.mark.parametrize(
    "replicas", [8] if cases.ON_JAX else [4, pytest.param(8, marks=pytest.mark.slow)]
)
def test_replicas_some_of_which_get_nothing_of_the_last_batch(replicas):
    case = CASES["sample weights, regularisers and a clip"]
    case.check(keras, replicas, lambda model: tpukit.accumulate(model, 1))


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_a_mean_over_the_sample_weights():
    loss = cases.entropy(keras, reduction="mean_with_sample_weight")
    Case(functools.partial(convnet, loss=loss), (IMAGES, CLASS, WEIGHT), static=True).check(keras)


@pytest.mark.parametrize("mode", ["jit_compile", "run_eagerly"])
@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_compiled_by_xla_and_eagerly(mode):
    build = functools.partial(cases.subclassed, **{mode: True})
    Case(build, ((IDS, IMAGES), cases.TAGS)).check(keras, 1, lambda m: tpukit.accumulate(m, 8))


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_float16_keeps_close_to_the_plain_step():
    def build(keras):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 256.0)
        return convnet(keras, optimizer, dtype="mixed_float16")

    Case(build, (IMAGES, CLASS), static=True, tolerance=5e-3).check(keras)


class DenseSGD(keras.optimizers.SGD):
    """Keras takes the norm of an embedding's gradient before adding up the rows of a word."""

    def apply(self, grads, trainable_variables=None):
        dense = grads if cases.ON_JAX else list(map(tf.convert_to_tensor, grads))
        return super().apply(dense, trainable_variables)


def hub_bert(keras):
    """A tagger and a regressor on keras-hub's BERT, with every feature that `compile` has."""
    keras_hub = pytest.importorskip("keras_hub")
    bert = keras_hub.models.BertBackbone(cases.WORDS, 2, 2, 8, 16, 0.0, cases.LENGTH)
    l2 = keras.regularizers.L2(0.05)
    tags = keras.layers.Dense(cases.CLASSES, kernel_regularizer=l2, name="tags")
    score = keras.layers.Dense(1, name="score")
    outputs = bert.output
    model = keras.Model(
        bert.input,
        {"tags": tags(outputs["sequence_output"]), "score": score(outputs["pooled_output"])},
    )
    model.compile(
        keras.optimizers.LossScaleOptimizer(DenseSGD(0.1, global_clipnorm=0.5), 64.0),
        {"tags": cases.entropy(keras, ignore_class=-100), "score": "mse"},
        weighted_metrics={"score": ["mae"]},
        steps_per_execution=2,
    )
    return model


@pytest.mark.slow
@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_a_keras_hub_bert_with_everything_at_once():
    inputs = {"token_ids": IDS, "segment_ids": IDS % 2, "padding_mask": cases.REAL.astype("int32")}
    weights = {"tags": np.outer(WEIGHT, np.ones(cases.LENGTH, "float32")), "score": WEIGHT}
    case = Case(hub_bert, (inputs, {"tags": SOME_TAGS, "score": cases.SCORE}, weights))
    case.static = True
    case.check(keras, 2, lambda model: tpukit.recompute(tpukit.accumulate(model, 2)))


@pytest.mark.slow
def test_a_keras_hub_bert_with_a_tuple_class_weights_and_a_short_last_batch():
    keras_hub = pytest.importorskip("keras_hub")

    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.bert = keras_hub.models.BertBackbone(cases.WORDS, 1, 2, 8, 16, 0.0, cases.LENGTH)
            self.head = keras.layers.Dense(cases.CLASSES)

        def call(self, inputs):
            ids, mask = inputs
            named = {"token_ids": ids, "segment_ids": ids % 2, "padding_mask": mask}
            return self.head(self.bert(named)["pooled_output"])

    inputs = (IDS, cases.REAL.astype("int32"))

    def build(keras):
        model = Classifier()
        model(inputs)
        model.compile(DenseSGD(0.1), cases.entropy(keras), metrics=["accuracy"], jit_compile=False)
        return model

    Case(build, (inputs, CLASS), {"class_weight": {0: 0.2, 1: 1.0, 2: 4.0}}).check(keras)


def test_the_model_sees_only_micro_batches_and_is_built_by_the_first_step():
    seen = set()

    class Watched(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            seen.add(x.shape[0])
            return self.dense(x)

    model = tpukit.accumulate(Watched(), 4)
    model.compile("sgd", "mse")
    model.fit(tf.data.Dataset.from_tensors((tf.ones([12, 2]), tf.ones([12, 1]))), verbose=0)
    assert seen == {4}
    assert model.optimizer.iterations.numpy() == 1


@pytest.mark.parametrize(("examples", "size"), [(16, 4), (6, 3), (13, 1), (2, 2)])
def test_micro_batches_are_the_largest_that_divide_the_batch(examples, size):
    parts = MicroBatches({"x": tf.range(examples), "absent": None}, 4, line_of(keras.Model()))
    assert parts.size == size
    assert [x for i in range(parts.passes) for x in parts[i]["x"]] == list(range(examples))


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_the_model_saves_and_loads_as_before(tmp_path):
    model = tpukit.accumulate(tpukit.accumulate(convnet(keras), 4), 2)
    tpukit.recompute(model, layers=model.layers[:1])
    model.fit(IMAGES, CLASS, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is keras.Sequential
    np.testing.assert_array_equal(loaded(IMAGES), model(IMAGES))


@pytest.mark.both_engines
def test_an_unknown_train_step_is_refused():
    class Own(keras.Model):
        def train_step(self, data):
            return {}

    with pytest.raises(UsageError, match="Own has a train_step"):
        tpukit.accumulate(Own(), 2)
    with pytest.raises(UsageError, match="micro_batch_size"):
        tpukit.accumulate(convnet(keras), 0)
    with pytest.raises(UsageError, match="state per example"):
        tpukit.accumulate(keras.Sequential([keras.layers.GRU(2, stateful=True)]), 2)


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_batch_normalisation_is_refused_unless_it_is_frozen_or_accepted():
    model = keras.Sequential([keras.Input([2]), keras.layers.BatchNormalization(name="norm")])
    with pytest.raises(UsageError, match=r"\(norm\).*micro_batch_statistics=True"):
        tpukit.accumulate(model, 2)

    model.layers[0].trainable = False
    tpukit.accumulate(model, 2)
    model.layers[0].trainable = True
    model.compile("sgd", "mse")
    batch = np.arange(8.0).reshape(4, 2)
    with pytest.raises(UsageError, match="micro_batch_statistics=True"):
        model.train_on_batch(batch, batch)

    tpukit.accumulate(model, 2, micro_batch_statistics=True).train_on_batch(batch, batch)
    assert model.optimizer.iterations.numpy() == 1


@pytest.mark.both_engines
def test_each_replica_and_micro_batch_has_its_own_dropout_mask():
    blocks.check_masks_differ(keras)
    blocks.check_masks_differ(keras, lambda model: tpukit.recompute(model, layers=model.layers))


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_a_loss_that_reduces_by_itself_is_named_and_taken_as_a_mean():
    def own_mean(labels, logits):
        return keras.ops.mean(keras.losses.sparse_categorical_crossentropy(labels, logits, True))

    with pytest.warns(tpukit.InexactWarning, match="own_mean reduces the batch"):
        Case(functools.partial(convnet, loss=own_mean), (IMAGES, CLASS), static=True).check(keras)


def test_a_subclass_of_a_keras_loss_is_not_trusted():
    class Ranked(keras.losses.MeanSquaredError):
        pass

    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", Ranked(), run_eagerly=True)
    with pytest.warns(tpukit.InexactWarning, match="scores each example by itself"):
        tpukit.accumulate(model, 2).train_on_batch(np.ones((4, 2)), np.ones((4, 1)))


@pytest.mark.both_engines
def test_a_loss_that_a_layer_adds_is_named():
    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(keras.ops.sum(x))
            return x

    model = keras.Sequential([keras.layers.Dense(1), Penalty(name="penalty")])
    model.compile("sgd", "mse")
    with pytest.warns(tpukit.InexactWarning, match="penalty adds a loss"):
        tpukit.accumulate(model, 2).train_on_batch(np.ones((4, 2)), np.ones((4, 1)))

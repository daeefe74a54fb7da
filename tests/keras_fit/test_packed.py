"""`fit`, `evaluate` and `predict` of a pretrained model against Keras's own padded steps."""

import json
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import tpukit
from tests.keras_fit import cases
from tpukit.devices import table
from tpukit.errors import UsageError
from tpukit.keras_fit.packed import dispatch
from tpukit.keras_fit.packed.batch import Padded
from tpukit.keras_fit.packed.sample import Sample

pytestmark = pytest.mark.both_engines
slow = pytest.mark.slow

EXAMPLES, BATCH, LENGTH, CLASSES = 35, 16, 24, 3  # the last batch has 3

_random = np.random.default_rng(0)
REAL = np.arange(LENGTH) < _random.integers(2, 12, size=(EXAMPLES, 1))
IDS = (_random.integers(5, 20, size=REAL.shape) * REAL).astype("int32")
INPUTS = {"input_ids": IDS, "attention_mask": REAL.astype("int32")}
LEFT = {name: x[:, ::-1].copy() for name, x in INPUTS.items()}
CLASS = _random.integers(CLASSES, size=EXAMPLES)
WEIGHT = _random.uniform(0.1, 3, size=EXAMPLES).astype("float32")
TOKEN_WEIGHT = (_random.uniform(0.1, 3, size=REAL.shape) * REAL).astype("float32")
CHOSEN = REAL & (_random.random(REAL.shape) < 0.4)
CHOSEN[2:8] = False
TAGS = np.where(CHOSEN, IDS % CLASSES, -100)
SPANS = {"start_positions": np.where(CLASS, 0, -100), "end_positions": REAL.sum(1) - 1}


class Extremes(keras.metrics.Metric):
    """It takes no mask or weight, and its state is no sum, so any empty slot would show."""

    def __init__(self):
        super().__init__(name="extremes")
        self.seen = self.add_variable((), "zeros")
        self.most = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.seen.assign_add(ops.cast(ops.shape(y_pred)[0], "float32"))
        self.most.assign(ops.maximum(self.most, ops.max(ops.abs(y_pred))))

    def result(self):
        return {"seen": self.seen + 0.0, "most": self.most + 0.0}


def pairwise(y_true, y_pred):
    """Each example's part depends on all the others."""
    scores, y_true = y_pred[:, 0], ops.reshape(y_true, (-1,))
    above = ops.cast(y_true[:, None] > y_true, "float32")
    return ops.mean(above * ops.softplus(scores - scores[:, None]), axis=1)


@pytest.fixture
def packed(monkeypatch):
    """The layout of each batch that has been packed."""
    layouts, pack = [], Padded.packed
    monkeypatch.setattr(Padded, "packed", lambda *given: layouts.append(given[1]) or pack(*given))
    return layouts


@pytest.fixture
def compare(tiny_model, monkeypatch, packed):
    """Checks that a script's updates and logs are those that Keras alone makes on one device."""

    def run(task, prepare, family, fit):
        sizes = {"num_labels": CLASSES} if task not in ("qa", "mlm") else {}
        model = tpukit.from_pretrained(tiny_model(family, num_hidden_layers=1), task, **sizes)
        before = model.get_weights()
        prepare(model)
        logs = model.fit(**{"batch_size": BATCH, **fit}, shuffle=False, verbose=0).history
        pairs = zip(model.get_weights(), before, strict=True)
        moved = [(new - old).ravel() for new, old in pairs if new.dtype.kind == "f"]
        return model, np.concatenate(moved), logs

    def check(task, prepare, replicas=1, family="bert", tolerance=2e-5, **fit):
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "is_unchanged", lambda *_: False)
            _, expected, expected_logs = run(task, prepare, family, fit)
        assert not packed
        with cases.replicas(replicas).scope():
            model, found, logs = run(task, prepare, family, fit)
        assert np.linalg.norm(expected) > 1e-3
        assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)
        assert logs.keys() == expected_logs.keys()
        for name, values in logs.items():
            np.testing.assert_allclose(values, expected_logs[name], 10 * tolerance, 1e-6, name)
        return model

    return check


@pytest.mark.parametrize("replicas", [pytest.param(1, marks=slow), 2, pytest.param(8, marks=slow)])
def test_class_weights_a_custom_metric_and_a_short_last_batch(compare, packed, replicas):
    def prepare(model):
        model.network.head.classifier.kernel.regularizer = keras.regularizers.L2(0.05)
        model.network.encoder.embeddings.trainable = False
        optimizer = keras.optimizers.SGD(0.1, global_clipnorm=0.3, weight_decay=0.01)
        model.compile(optimizer, metrics=["accuracy", Extremes()], weighted_metrics=["accuracy"])

    weights = {0: 0.2, 1: 1.0, 2: 4.0}
    model = compare("classification", prepare, replicas, x=INPUTS, y=CLASS, class_weight=weights)
    assert [layout.replicas for layout in packed] == [replicas] * 3
    assert model.real_tokens == REAL.sum()


@pytest.mark.parametrize("replicas", [1, pytest.param(8, marks=slow)])
@pytest.mark.slow_on_jax
def test_a_language_model_is_scored_pass_by_pass(compare, packed, replicas):
    def prepare(model):
        model.compile(
            keras.optimizers.SGD(0.1), metrics=["accuracy"], weighted_metrics=["accuracy"]
        )
        model.micro_batch_size, model.recompute_policy = 2, "full"

    words = np.where(CHOSEN, IDS, -100)
    data = tf.data.Dataset.from_tensor_slices(({**INPUTS, "labels": words}, words, TOKEN_WEIGHT))
    compare("mlm", prepare, replicas, x=data.batch(BATCH, True), batch_size=None)
    assert {(x.micro_batch_size <= 2, x.recompute) for x in packed} == {(True, "full")}


SCRIPTS = {
    "a loss that compares examples": (
        *("regression", lambda: {"loss": pairwise}),
        {"x": INPUTS, "y": WEIGHT, "replicas": 2},
    ),
    "one of Keras's that does": (
        *("multilabel", lambda: {"loss": "dice"}),
        {"x": INPUTS, "y": np.eye(3, dtype="float32")[CLASS]},
    ),
    "a summed loss": (
        *(
            "classification",
            lambda: {"loss": cases.entropy(keras, reduction="sum"), "steps_per_execution": 2},
        ),
        {"x": INPUTS, "y": CLASS, "sample_weight": WEIGHT / 16},
    ),
    "tags, and validation": (
        *("tagging", lambda: {"metrics": ["accuracy"]}),
        {"x": {**INPUTS, "labels": TAGS}, "validation_data": (INPUTS, TAGS)},
    ),
    "tags in the padding, with weights": (
        *("tagging", lambda: {"loss": cases.entropy(keras), "metrics": ["accuracy"]}),
        {"x": INPUTS, "y": IDS % CLASSES, "sample_weight": TOKEN_WEIGHT},
    ),
    "spans, some without a place": (
        *("qa", lambda: {"metrics": {"start_logits": ["accuracy"]}}),
        {"x": INPUTS, "y": SPANS, "validation_data": ({**INPUTS, **SPANS},)},
    ),
    "words that are chosen by their weights": (
        *("mlm", lambda: {"loss": cases.entropy(keras, reduction="mean_with_sample_weight")}),
        {"x": INPUTS, "y": IDS, "sample_weight": TOKEN_WEIGHT, "validation_split": 0.08},
    ),
    "padding on the left": (
        *("tagging", dict),
        {"x": LEFT, "y": TAGS[:, ::-1].copy(), "family": "roberta"},
    ),
}


@slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_keep_their_maths(compare, packed, name):
    task, options, fit = SCRIPTS[name]

    def prepare(model):
        model.compile(keras.optimizers.SGD(0.1), **options())
        model.micro_batch_size = 2

    compare(task, prepare, **fit)
    assert len(packed) >= 2


@slow
@pytest.mark.parametrize("task", ["tagging", "qa"])
def test_batches_of_any_width_share_a_compiled_program(compare, packed, monkeypatch, task):
    """TensorFlow takes the route of a GPU, on which XLA runs the passes and the optimizer."""
    if not cases.ON_JAX:
        gpu = table.lookup("t4")
        monkeypatch.setattr("tpukit.keras_fit.packed.on_tensorflow.accelerator_of", lambda _: gpu)
    widths, pack = [], Padded.packed
    monkeypatch.setattr(Padded, "packed", lambda *x: widths.append(x[0].ids.shape[1]) or pack(*x))

    class Batches(keras.utils.PyDataset):
        num_batches = 4  # the last is smaller, and shares only the optimizer's program

        def __getitem__(self, index):
            longest, short = (
                np.flatnonzero(x) for x in (REAL.sum(1) == 11 - index, REAL.sum(1) < 8)
            )
            rows = [longest[0], *short[index : index + (5 if index < 3 else 2)]]
            given = {**INPUTS, **(SPANS if task == "qa" else {"labels": TAGS})}
            return ({k: x[rows][..., : 11 - index] for k, x in given.items()},)

    def prepare(model):
        rate = keras.optimizers.schedules.PolynomialDecay(0.1, 4)
        model.compile(keras.optimizers.SGD(rate, weight_decay=0.1))

    compare(task, prepare, x=Batches(), batch_size=None)
    assert (len(widths), len(set(widths)), len(set(packed))) == (4, 1, 2)


@slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_float16_is_scaled(compare, packed, replicas):
    def prepare(model):
        model.network.precision = "float16"
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 512.0))

    compare("classification", prepare, replicas, tolerance=1e-2, x=INPUTS, y=CLASS)
    assert {layout.precision for layout in packed} == {"float16"}


@slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_what_packing_would_change_keeps_its_padding(compare, packed, replicas):
    """BERT counts positions from the padding's start, and only the first batch has any there."""
    inputs = {name: np.concatenate([LEFT[name][:BATCH], x[BATCH:32]]) for name, x in INPUTS.items()}
    compare("classification", lambda model: model.compile("sgd"), replicas, x=inputs, y=CLASS[:32])
    assert len(packed) == 1


@pytest.mark.parametrize(("task", "replicas"), [("tagging", 1), pytest.param("qa", 8, marks=slow)])
def test_predict_gives_what_a_call_gives(tiny_model, packed, task, replicas):
    inputs = {name: x[:11].copy() for name, x in INPUTS.items()}
    inputs["attention_mask"][4] = 0
    with cases.replicas(replicas).scope():
        model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1), task)
        found, expected = model.predict(inputs, verbose=0), model(inputs)
    keras.tree.map_structure(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), found, expected)
    assert packed


def test_a_bad_batch_is_named_and_costs_no_weights(tiny_model):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1))
    model.compile("sgd")
    before, bad = model.get_weights(), {**INPUTS, "input_ids": IDS + 99}
    for use in (model.fit, model.evaluate, model.predict):
        with pytest.raises(UsageError, match="input_ids must be"):
            use((batch for batch in [(bad, CLASS % 2)] * 3), verbose=0)
    keras.tree.map_structure(np.testing.assert_array_equal, model.get_weights(), before)


def test_a_step_or_a_loss_of_the_scripts_own_is_not_passed_over(tiny_model):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1))
    assert dispatch.is_unchanged(tpukit.accumulate(model, 2), "train")
    assert model.micro_batch_size == 2
    model.compute_loss = types.MethodType(lambda self, *_, **__: 0.0, model)
    unchanged = [dispatch.is_unchanged(model, name) for name in ("train", "test", "predict")]
    assert unchanged == [False, False, True]
    assert not hasattr(model, "real_tokens")  # so that Throughput counts them by itself


def test_the_plan_has_room_for_every_batch_and_seldom_changes(tiny_model):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1), "mlm")
    samples = [Sample()]
    for longest in range(4, 67):
        mask = (np.arange(longest) < np.array([[longest], [3]])).astype("int32")
        words = np.where(mask & (np.arange(longest) % 3 == 0), 7, -100)
        batch = Padded(model.architecture.head, mask, mask, mask, words, None)
        samples.append(samples[-1].having(batch))
        workload = samples[-1].workload
        assert longest <= workload.longest <= 66
        assert workload.most_scored >= (words != -100).sum(axis=1).max()
    assert len(set(samples)) < 12
    assert [Sample((500,), 9, 512, 99).narrowed(x).longest for x in (9, 129, 300)] == [64, 256, 512]
    model.progress.training = samples[-1]
    model.planned_for = json.loads(json.dumps(model.planned_for))
    assert model.progress.training == samples[-1]


@pytest.mark.slow_on_jax
def test_it_is_exported_with_no_signature(tiny_model, tmp_path):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1))
    model.export(tmp_path, verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    for part in (np.s_[:3, :12], np.s_[:1]):
        inputs = {**INPUTS, "token_type_ids": INPUTS["attention_mask"]}
        inputs = {name: x[part].astype("int64") for name, x in inputs.items()}
        np.testing.assert_allclose(served.serve(inputs), model(inputs), atol=1e-5)


@slow
def test_it_is_exported_as_onnx(tiny_model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = tpukit.from_pretrained(tiny_model("roberta", num_hidden_layers=1), "tagging")
    model.export(tmp_path / "model.onnx", "onnx", verbose=False)
    inputs = {name: x.astype("int64") for name, x in INPUTS.items()}
    (found,) = runtime.InferenceSession(str(tmp_path / "model.onnx")).run(None, inputs)
    np.testing.assert_allclose(found, model(inputs), atol=1e-5)


@slow
def test_a_resumed_run_keeps_the_plan_and_so_its_dropout(tiny_model, tmp_path):
    """Had it planned anew, from the short texts that it meets first, it would pack other rows."""
    order = np.argsort(-REAL.sum(1))[[*range(8), *range(-8, 0)]]
    inputs = {name: x[order] for name, x in INPUTS.items()}

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    def fit(*callbacks):
        model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1, dropout=0.3), num_labels=3)
        model.compile("sgd")
        model.fit(inputs, CLASS[order], 8, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model.get_weights()

    fit(Stop(), tpukit.callbacks.Checkpoint(tmp_path))
    resumed = fit(tpukit.callbacks.Checkpoint(tmp_path))
    keras.tree.map_structure(np.testing.assert_array_equal, resumed, fit())


@slow
def test_it_trains_within_another_model(tiny_model):
    inner = tpukit.from_pretrained(tiny_model(num_hidden_layers=1, dropout=0.1), num_labels=3)
    inputs = {name: keras.Input([LENGTH], dtype="int32", name=name) for name in INPUTS}
    model = tpukit.recompute(keras.Model(inputs, keras.layers.Softmax()(inner(inputs))))
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    before = inner.get_weights()[0]
    assert np.isfinite(model.train_on_batch(INPUTS, CLASS))
    assert (inner.get_weights()[0] != before).any()


@slow
def test_a_language_models_metrics_see_no_label_that_the_script_did_not_give(tiny_model, packed):
    def weighed(y_true, y_pred):
        """One number for all the tokens, of which the padding has the label 0."""
        real = ops.cast(y_true > 0, "float32")
        return ops.sum(real * ops.max(y_pred, -1)) / ops.sum(real)

    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1), "mlm")
    found = []
    for eagerly in (True, False):
        entropy = keras.metrics.SparseCategoricalCrossentropy(from_logits=True)
        options = {"metrics": [weighed], "weighted_metrics": [entropy], "run_eagerly": eagerly}
        model.compile(loss=cases.entropy(keras), **options)
        model.micro_batch_size = 2
        found.append(model.test_on_batch(INPUTS, IDS, TOKEN_WEIGHT, return_dict=True))
    assert found[1] == pytest.approx(found[0], rel=1e-4)
    assert len(packed) == 1

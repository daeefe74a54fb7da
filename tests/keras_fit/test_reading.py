"""What a model gets when it reads a `tpukit.dataset`: its own class ids, and the right order."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tpukit
from tests import tiny
from tests.keras_fit import cases
from tests.keras_fit.records import check_any_model_reads_in_order, numbered, write_records
from tests.samples import HEADS
from tpukit.data import shards
from tpukit.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")

CLASSES = ["apple", "Mango", "zebra"]
TEXTS = [f"w{number} w{number % 7}" for number in range(21)]
COLUMNS = {
    "train": {"text": TEXTS, "label": CLASSES * 7},
    "test": {"text": TEXTS[:6], "label": CLASSES[1:] * 3},  # it lacks the first class
}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("prepared")
    for name, data in COLUMNS.items():
        tpukit.prepare(data=data, model=tiny_model(), output_dir=root / name, cache_dir=root)
    return root


@pytest.fixture
def load(tiny_model):
    def load(folder=None, **options):
        model = tpukit.from_pretrained(folder or tiny_model(num_hidden_layers=1), **options)
        model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
        return model

    return load


def logits(model, name):
    return model(tiny.tokenizer()(COLUMNS[name]["text"], return_tensors="np")["input_ids"])


def loss(model, name):
    ids = np.array([model.labels.index(label) for label in COLUMNS[name]["label"]])
    return pytest.approx(float(cases.entropy(keras)(ids, logits(model, name))), rel=1e-5)


@pytest.mark.parametrize("labels", [None, CLASSES[::-1], sorted(CLASSES)])
def test_ids_are_the_models_and_the_names_reach_its_export(folders, load, tmp_path, labels):
    model = load(num_labels=3, labels=labels)
    train, test = (tpukit.dataset(folders / name, 8) for name in COLUMNS)
    history = model.fit(train, validation_data=test, verbose=0).history
    assert history == {"loss": [loss(model, "train")], "val_loss": [loss(model, "test")]}
    assert model.evaluate(test, verbose=0) == loss(model, "test")

    model.save_pretrained(tmp_path)
    exported = json.loads((tmp_path / "config.json").read_text())["id2label"]
    assert list(exported.values()) == list(labels or train.classes)


def test_classes_that_cannot_be_matched_stop_the_run(folders, load, tiny_model):
    train, test = (tpukit.dataset(folders / name, 8) for name in COLUMNS)
    backwards = load(labels=train.classes[::-1])
    on_ids = load(tiny_model("bert", HEADS["classification"], num_labels=3))
    in_order = tpukit.dataset(folders / "train", 8, labels=train.classes)
    refused = {
        "'apple' is not one of": (load(labels=CLASSES[1:]).fit, train),
        "has 3 classes without names, and the data has 2": (load(num_labels=3).evaluate, test),
        "has 2 classes without names, and the data has 3": (load().fit, train),
        "trained on class ids": (on_ids.evaluate, train),
        "The model's classes are 0=zebra": (backwards.fit, in_order),
        "the model's labels, in their order": (backwards.fit, train.prefetch(1)),
    }
    for message, (method, data) in refused.items():
        with pytest.raises(UsageError, match=message):
            method(data, verbose=0)
    assert np.isfinite(on_ids.evaluate(in_order, verbose=0))


def test_a_script_may_merge_classes_or_score_two_with_one_logit(folders, load):
    merged = tpukit.dataset(folders / "train", 8).map(lambda x, y: (x, y % 2))
    model = load(labels=["even", "odd"])
    assert np.isfinite(model.evaluate(merged, verbose=0))
    one_logit = load(task="multilabel", num_labels=1)
    assert np.isfinite(one_logit.evaluate(tpukit.dataset(folders / "test", 8), verbose=0))


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_any_other_model_keeps_the_ids_that_it_was_fitted_to(folders):
    def constant():
        """Always says that the last class is the likeliest, and the first the least likely."""
        names = ("input_ids", "attention_mask", "token_type_ids")
        inputs = {name: keras.Input([4], name=name) for name in names}
        bias = keras.initializers.Constant([0.0, 1.0, 2.0])
        head = keras.layers.Dense(3, kernel_initializer="zeros", bias_initializer=bias)
        model = keras.Model(inputs, head(keras.layers.Add()(list(inputs.values()))))
        model.compile(keras.optimizers.SGD(0.0), cases.entropy(keras), metrics=["accuracy"])
        return model

    model, test = constant(), tpukit.dataset(folders / "test", 8)
    with pytest.raises(UsageError, match="3 classes without names"):
        model.evaluate(test, verbose=0)
    model.fit(tpukit.dataset(folders / "train", 8), verbose=0)
    assert model.evaluate(test, verbose=0)[1] == 0.5


def test_predict_answers_in_the_order_of_the_input_of_a_prepared_folder(folders, load):
    model = load()
    answers = model.predict(tpukit.dataset(folders / "train", 8, repeat=True), verbose=0)
    np.testing.assert_allclose(answers, logits(model, "train"), atol=1e-5)


def test_predict_refuses_a_prepared_folder_whose_order_is_lost(
    load, tiny_model, tmp_path, monkeypatch
):
    def prepared(name, **options):
        tpukit.prepare(
            data=COLUMNS["train"], model=tiny_model(), output_dir=tmp_path / name, **options
        )
        return tpukit.dataset(tmp_path / name, 8, shuffle=False)

    with pytest.raises(UsageError, match="7 unlabelled left out"):
        load().predict(prepared("part", unlabelled="apple"))
    monkeypatch.setattr(shards, "PILE_BYTES", 500)
    model, large = load(labels=CLASSES), prepared("large")
    with pytest.raises(UsageError, match="records were shuffled"):
        model.predict(large)
    assert model.evaluate(large, verbose=0) == loss(model, "train")


def test_fewer_examples_than_replicas_are_each_taken_once(tiny_model, tmp_path):
    rows = numbered(range(5, 8))
    data = tpukit.dataset(write_records(tmp_path / "a", rows), 16, drop_remainder=True)
    with cases.replicas(4).scope():
        model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1))
        model.compile("sgd")
    expected = model(
        [np.array([row[name] for row in rows]) for name in ("input_ids", "input_mask")]
    )
    np.testing.assert_allclose(model.predict(data, verbose=0), expected, atol=1e-5)
    mean = float(cases.entropy(keras)(np.array([row["label_ids"][0] for row in rows]), expected))
    assert model.evaluate(data, verbose=0) == pytest.approx(mean, rel=1e-5)


def test_fit_still_shuffles(load, tmp_path):
    model, seen = load(), []
    model.train_step = lambda batch: seen.extend(batch[0]["input_ids"][:, 0].numpy()) or {}
    model.fit(tpukit.dataset(write_records(tmp_path / "a", numbered(range(20))), 4), epochs=2)
    assert sorted(seen[:20]) == sorted(seen[20:]) == list(range(20))
    assert sorted(seen[:20]) != seen[:20] != seen[20:]


def test_what_was_made_from_a_dataset_for_training_is_refused(load, tmp_path):
    def derived(**options):
        files = write_records(tmp_path / "a", numbered(range(6)))
        return tpukit.dataset(files, 4, **options).prefetch(tf.data.AUTOTUNE)

    model = load()
    with pytest.raises(UsageError, match="shuffle=False"):
        model.predict(derived())
    with pytest.raises(UsageError, match="drop_remainder=False"):
        model.fit(derived(), validation_data=derived(drop_remainder=True))
    assert len(model.predict(derived(shuffle=False), verbose=0)) == 6


@pytest.mark.both_engines
def test_any_model_evaluates_and_predicts_each_example_once_in_order(tmp_path):
    check_any_model_reads_in_order(keras, tmp_path)


def test_a_wrapped_classifier_still_decides_the_ids(folders, load):
    class Wrapper(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, features):
            return self.inner(features)

    model = Wrapper(load(labels=CLASSES[::-1]))
    model.compile(keras.optimizers.SGD(0.0), cases.entropy(keras), run_eagerly=True)
    history = model.fit(tpukit.dataset(folders / "train", 32), verbose=0).history
    assert history == {"loss": [loss(model.inner, "train")]}

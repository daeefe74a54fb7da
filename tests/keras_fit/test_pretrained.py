import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import tpukit
from tests import tiny
from tests.keras_fit import cases
from tests.pytorch import load_pytorch
from tests.samples import HEADS
from tests.tpu_harness import run_on_tpu_build
from tpukit.errors import UsageError

TEXTS = tiny.sentences(4)


def encoded(family="bert"):
    return dict(tiny.tokenizer(family)(TEXTS, padding=True, return_tensors="np"))


def labels_for(task, mask):
    random = np.random.default_rng(0)
    if task == "qa":
        return {"start_positions": np.array([0, 1, 1, 2]), "end_positions": np.array([0, 1, 2, 2])}
    values = {
        "classification": random.integers(2, size=4),
        "regression": random.normal(size=4).astype("float32"),
        "multilabel": random.integers(2, size=(4, 2)).astype("float32"),
    }
    return {"labels": values.get(task, np.where(mask, random.integers(2, size=mask.shape), -100))}


@pytest.mark.parametrize(
    ("task", "family"),
    [
        *(("classification", "bert"), ("regression", "distilbert"), ("multilabel", "bert")),
        *(("tagging", "roberta"), ("qa", "bert"), ("mlm", "bert")),
    ],
)
def test_each_head_trains_and_is_exported_as_pytorch_computes_it(
    tiny_model, tmp_path, task, family
):
    model = tpukit.from_pretrained(tiny_model(family), task)
    inputs = encoded(family)
    if task == "qa":  # PyTorch's softmax over positions takes in the padding
        inputs["attention_mask"][:] = 1
    inputs.update(labels_for(task, inputs["attention_mask"]))
    model.compile(keras.optimizers.SGD(0.01), run_eagerly=True)
    before = model.fit(inputs, verbose=0).history["loss"][0]
    after = model.evaluate(inputs, verbose=0, return_dict=True)["loss"]
    assert after < before

    model.save_pretrained(tmp_path)
    theirs = load_pytorch(tmp_path, task)(**{k: torch.tensor(x) for k, x in inputs.items()})
    assert after == pytest.approx(theirs.loss.item(), rel=1e-4)


def test_a_fine_tuned_head_is_kept_and_survives_a_keras_file(tiny_model, tmp_path):
    folder = tiny_model("bert", HEADS["classification"], labels=("no", "maybe", "yes"))
    model = tpukit.from_pretrained(folder)
    inputs = encoded()
    theirs = load_pytorch(folder, "classification")(
        **{k: torch.tensor(x) for k, x in inputs.items()}
    )
    np.testing.assert_allclose(model.predict(inputs, verbose=0), theirs.logits.detach(), atol=1e-5)

    model.compile("adam", metrics=["accuracy"], run_eagerly=True)
    model.fit(inputs, np.array([0, 1, 2, 0]), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(inputs), model(inputs))
    assert loaded.labels == ("no", "maybe", "yes")
    assert loaded.optimizer.iterations.numpy() == 1

    with pytest.raises(UsageError, match="3 labels, not 2"):
        tpukit.from_pretrained(folder, num_labels=2)
    resized = tpukit.from_pretrained(folder, num_labels=2, ignore_mismatched_sizes=True)
    assert resized(inputs).shape == (4, 2)


def test_a_fine_tuned_heads_labels_cannot_be_reordered(tiny_model):
    folder = tiny_model("bert", "ForSequenceClassification", labels=("no", "yes"))
    with pytest.raises(UsageError, match="no, yes, in that order"):
        tpukit.from_pretrained(folder, labels=["yes", "no"])


def test_accuracy_leaves_out_the_tokens_without_a_label(tiny_model):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1), "tagging", num_labels=3)
    model.compile(keras.optimizers.SGD(0.0), metrics=["accuracy"], run_eagerly=True)
    right = np.argmax(model(cases.IDS), axis=-1) == cases.SOME_TAGS
    expected = pytest.approx(right[cases.SOME_TAGS >= 0].mean())
    assert model.test_on_batch(cases.IDS, cases.SOME_TAGS)[1] == expected
    logs = tpukit.accumulate(model, 7).fit(cases.IDS, cases.SOME_TAGS, 35, verbose=0).history
    assert logs["accuracy"] == [expected]


def test_regression_does_not_take_a_classifiers_head(tiny_model, tmp_path):
    folder = tiny_model("bert", HEADS["classification"], labels=("no", "maybe", "yes"))
    with pytest.raises(UsageError, match="3 labels, not 1"):
        tpukit.from_pretrained(folder, "regression")
    tpukit.from_pretrained(folder, "regression", num_labels=3).save_pretrained(tmp_path)
    assert len(tpukit.from_pretrained(tmp_path, "regression").labels) == 3


def test_dropout_differs_between_replicas_and_steps(tiny_model):
    strategy = cases.replicas(2)
    with strategy.scope():
        model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1), hidden_dropout_prob=0.5)
    step = tf.function(lambda: strategy.run(lambda: model(tf.constant([[2, 7, 3]]), training=True)))
    assert len({x.numpy().tobytes() for _ in range(2) for x in step().values}) == 4


def test_saving_leaves_a_tokenizer_that_was_saved_first(tiny_model, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    tpukit.from_pretrained(tiny_model()).save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()


def test_mistakes_are_named(tiny_model):
    with pytest.raises(UsageError, match="task must be one of"):
        tpukit.from_pretrained(tiny_model(), "translation")
    with pytest.raises(UsageError, match="takes 66 tokens at most"):
        tpukit.from_pretrained(tiny_model())(np.ones((1, 67), "int32"))


@pytest.mark.parametrize(
    ("head", "config", "arguments", "message"),
    [
        ("ForMaskedLM", {"tie_word_embeddings": False}, {"task": "mlm"}, "tie_word"),
        (HEADS["classification"], {}, {"task": "multilabel"}, "ignore_mismatched_sizes"),
        (HEADS["classification"], {"num_labels": 1}, {}, "1 labels, not 2"),
        ("", {}, {"num_labels": 1}, "two classes or more"),
        ("", {}, {"labels": ["a", "a"]}, "twice"),
        ("", {}, {"lora_rank": -1}, "lora_rank"),
    ],
)
def test_it_refuses_the_models_that_the_trainer_does(tiny_model, head, config, arguments, message):
    with pytest.raises(UsageError, match=message):
        tpukit.from_pretrained(tiny_model("bert", head, **config), **arguments)


@pytest.mark.parametrize(("task", "names"), [("qa", {"0": "start", "1": "end"}), ("mlm", None)])
def test_an_export_has_no_labels_of_the_head_before(tiny_model, tmp_path, task, names):
    folder = tiny_model("bert", HEADS["classification"], labels=("no", "maybe", "yes"))
    tpukit.from_pretrained(folder, task).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()).get("id2label") == names


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(("token_type_ids", [0, 2, 0]), ("input_ids", [2, 99, 3]), ("input_ids", [2, -1, 3])),
        *(("attention_mask", [1, 2, 2]), ("attention_mask", [1, 0, 1])),
    ],
)
def test_it_refuses_the_tokens_that_the_trainer_does(tiny_model, name, values):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1))
    inputs = {"input_ids": np.array([[2, 7, 3]]), name: np.array([values])}
    model.compile("sgd", jit_compile=True)  # which drops assertions, as a TPU does
    for use in (model, model.predict, lambda x: model.fit(x, np.ones(1))):
        with pytest.raises(UsageError, match=name):
            use(inputs)
    with pytest.raises(UsageError, match=name):
        model.predict(tf.data.Dataset.from_tensors(inputs), verbose=0)


def test_bad_tokens_that_only_a_compiled_call_sees_give_no_answer(tiny_model):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1))
    inputs = {"input_ids": tf.constant([[2, 3]]), "token_type_ids": tf.constant([[0, 2]])}
    with pytest.raises(tf.errors.InvalidArgumentError, match="token_type_ids must be 0 to 1"):
        tf.function(model)(inputs)
    assert np.isnan(tf.function(model, jit_compile=True)(inputs)).all()


@pytest.mark.parametrize(
    "steps",
    [
        ["classification:train"],
        pytest.param(
            ["mlm:train", "mlm:test", "tagging:train", "tagging:predict", "accumulated"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_its_steps_are_static_tpu_programs_in_bfloat16(tiny_model, steps):
    folder = tiny_model(dropout=0.1, num_hidden_layers=1, max_position_embeddings=128)
    for program in run_on_tpu_build("tests.keras_fit.tpu_program", folder, *steps):
        assert "CrossReplicaSum" not in program["ops_in_loops"]
        assert sum(left[0] == "bfloat16" for left, _ in program["matmuls"]) > 5
        if "rows" in program:
            assert program["rows"] < 128 / 5
        else:
            assert "MatMul" in program["ops_in_loops"]
            assert "drop_remainder=True" in program["refusal"]


def test_too_many_tokens_are_refused_even_if_the_length_is_only_known_later(tiny_model):
    model = tpukit.from_pretrained(tiny_model())
    call = tf.function(model, input_signature=[tf.TensorSpec([None, None], tf.int32)])
    assert call(tf.ones([1, 66], tf.int32)).shape == (1, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="66 tokens at most"):
        call(tf.ones([1, 67], tf.int32))


def test_a_classifier_finds_the_first_token_after_padding_on_the_left(tiny_model):
    model = tpukit.from_pretrained(tiny_model("roberta"))
    ids = np.array([[2, 7, 8, 3, 0, 0], [0, 0, 2, 7, 8, 3]])
    right, left = model({"input_ids": ids, "attention_mask": (ids > 0).astype(int)})
    np.testing.assert_allclose(left, right, atol=1e-5)

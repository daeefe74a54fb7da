"""Given a tokenizer, `tpukit.dataset` reads what `tpukit.train` does."""

import keras
import numpy as np
import pytest
import transformers

import tpukit
from tests import tiny
from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.errors import UsageError
from tpukit.jobs.job import Job

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`")

TOKENIZER = tiny.tokenizer()
CSV = 'review,stars\n"good, w1",pos\nbad,neg\n,neg\ngood w2 w3 w4 w5 w6,pos\n'
COLUMNS = {"text_columns": "review", "label_column": "stars"}
TEXTS = ["good, w1", "bad", "", "good w2 w3 w4 w5 w6"]


@pytest.fixture
def csv(tmp_path):
    (tmp_path / "train.csv").write_text(CSV)
    return tmp_path / "train.csv"


def whole(data, **options):
    """The one batch of all the examples, in lists."""
    (batch,) = tpukit.dataset(data, 64, **{"tokenizer": TOKENIZER, "shuffle": False, **options})
    return keras.tree.map_structure(lambda x: x.numpy().tolist(), batch)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_csv_gives_what_the_tokenizer_would(csv, family):
    tokenizer = tiny.tokenizer(family)
    features, labels = whole(csv, tokenizer=tokenizer, max_seq_length=6, **COLUMNS)
    assert features == dict(tokenizer(TEXTS, padding=True, truncation=True, max_length=6))
    assert labels == [1, 0, 0, 1]


def test_it_takes_the_records_that_training_has_cached(csv, tiny_model, tmp_path):
    flags = {"cache_dir": tmp_path / "shared", **COLUMNS}
    job = Job(Config.from_options(model=tiny_model(), train_files=csv, **flags))
    with job.cache:
        records = job.records(job.find("train_files"), Request(shuffled=True, labelled=True))
    batches = tpukit.dataset(csv, 2, tokenizer=tiny_model(), **flags)
    assert batches.recipe.source._records.paths == records.paths


@pytest.mark.both_engines
def test_fit_leaves_out_an_empty_text_and_predict_answers_every_row_in_order(csv):
    class Length(keras.Model):
        def call(self, features):
            return keras.ops.sum(keras.ops.cast(features["attention_mask"], "float32"), 1)

    batches, model = tpukit.dataset(csv, 2, tokenizer=TOKENIZER, **COLUMNS), Length()
    assert batches.classes == ("neg", "pos")
    assert sorted(int(y) for _, labels in batches for y in labels) == [0, 1, 1]
    assert model.predict(batches, verbose=0).tolist() == [5, 3, 2, 8]


def test_data_in_memory_without_labels():
    assert whole({"text": ["good", "bad w0"]})["input_ids"] == [[2, 5, 3, 0], [2, 6, 11, 3]]


def test_each_tasks_labels_are_as_transformers_takes_them():
    texts = {"text": ["good", "bad"]}
    assert whole({**texts, "label": [0.5, 4.0]}, task="regression")[1] == [0.5, 4.0]
    sets = {**texts, "labels": [["a", "c"], []]}
    assert whole(sets, task="multilabel", labels=["c", "b", "a"])[1] == [[1, 0, 1], [0, 0, 0]]
    words = {"tokens": [["goods", "w1"], ["bad"]], "ner_tags": [["B-x", "O"], ["O"]]}
    assert whole(words, task="tagging", labels=["O", "B-x"])[1] == [
        [-100, 1, -100, 0, -100],
        [-100, 0, -100, -100, -100],
    ]
    answers = [{"text": ["w2 w3"], "answer_start": [3]}, {"text": ["w9"], "answer_start": [0]}]
    questions = {"question": ["good ?"] * 2, "context": ["w1 w2 w3"] * 2, "answers": answers}
    spans = whole(questions, task="qa")[1]
    assert spans == {"start_positions": [5, -100], "end_positions": [6, -100]}


def test_masks_are_new_in_each_epoch_and_the_same_in_a_resumed_run():
    text = " ".join(tiny.WORDS)

    def stream(skip):
        options = {"task": "mlm", "mlm_probability": 0.5, "repeat": True, "skip": skip}
        batches = tpukit.dataset({"text": [text]}, 1, tokenizer=TOKENIZER, **options)
        return [(x["input_ids"].numpy(), y.numpy()) for x, y in batches.take(2 - skip)]

    (ids, labels), second = stream(0)
    assert np.sum(labels != -100) == 20
    assert np.where(labels == -100, ids, labels).tolist() == TOKENIZER([text])["input_ids"]
    assert not np.array_equal(labels, second[1])
    np.testing.assert_array_equal(stream(1)[0], second)


def test_a_folder_that_was_prepared_for_any_task(tiny_model, tmp_path):
    words = {"tokens": [["good", "w1"]], "ner_tags": [["B-x", "O"]]}
    tpukit.prepare(data=words, model=tiny_model(), task="tagging", output_dir=tmp_path / "ready")
    assert whole(tmp_path / "ready", tokenizer=None) == whole(words, task="tagging")


def test_scores_are_not_taken_for_classes_unasked(tiny_model):
    model = tpukit.from_pretrained(tiny_model(num_hidden_layers=1), "regression")
    model.compile("sgd")
    batches = tpukit.dataset({"text": ["good", "bad"], "label": [2, 1]}, 2, tokenizer=TOKENIZER)
    for data in (batches, batches.prefetch(1)):
        with pytest.raises(UsageError, match="task='regression'"):
            model.fit(data)


def test_predict_refuses_answers_that_are_not_one_for_each_row():
    words = {"tokens": [tiny.WORDS[:20]], "ner_tags": [["O", "B-x"] * 10]}
    inputs = {
        "cut into windows": (words, {"task": "tagging", "max_seq_length": 8}),
        "1 unlabelled left out": (
            {"text": ["w1", "w2", "w3"], "label": ["a", "?", "b"]},
            {"unlabelled": "?"},
        ),
    }
    for message, (data, options) in inputs.items():
        batches = tpukit.dataset(data, 2, tokenizer=TOKENIZER, **options)
        with pytest.raises(UsageError, match=message):
            keras.Model().predict(batches)


def test_mistakes_are_named(csv):
    mistakes = {
        r"train.csv is not TFRecords. Give tokenizer=": {},
        "label_column needs tokenizer=": {"label_column": "stars"},
        "has no validation_split": {"tokenizer": TOKENIZER, "validation_split": 0.1},
        "task must be one of": {"tokenizer": TOKENIZER, "task": "embedding"},
        "one of transformers' fast ones": {"tokenizer": transformers.AutoTokenizer},
        "'pos' is not one of": {"tokenizer": TOKENIZER, "labels": ["neg", "meh"], **COLUMNS},
    }
    for message, options in mistakes.items():
        with pytest.raises(UsageError, match=message):
            tpukit.dataset(csv, 2, **options)

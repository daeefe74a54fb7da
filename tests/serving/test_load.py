import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import tpukit
from tests import samples, tiny
from tests.pytorch import text_logits
from tpukit.errors import UsageError
from tpukit.training import answering

pytestmark = pytest.mark.both_engines

EXACT = {"device": "cpu", "precision": "float32", "max_seq_length": 20}
TEXTS = tiny.sentences(9, longest=25)


@pytest.fixture(scope="module")
def loaded(trained):
    return functools.cache(lambda task: tpukit.load(trained(task), task=task, **EXACT))


def close(value):
    """`pytest.approx`, at any depth."""
    if isinstance(value, dict):
        return {key: close(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(close, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize(
    "task",
    [
        "classification",
        *(pytest.param(x, marks=pytest.mark.slow_on_jax) for x in ("tagging", "qa", "mlm")),
        pytest.param("embedding", marks=pytest.mark.slow_on_jax),
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("regression", "multilabel", "reranking")
        ),
    ],
)
def test_it_answers_as_predict_does(trained, loaded, task, monkeypatch):
    monkeypatch.setattr(answering, "_WINDOW", 8)
    monkeypatch.setattr(answering, "_PASS_TOKENS", 80)
    data = samples.data(task)
    if task == "mlm":
        data = {"text": [text.replace("w1", "[MASK] w1") for text in data["text"]]}
    elif task == "embedding":
        data = {"text": data["positive"]}
    expected = tpukit.predict(model=trained(task), task=task, data=data, **EXACT)
    for answer in expected:
        del answer["file"], answer["row"]
    assert any(answer["prediction"] for answer in expected)
    assert loaded(task)(data) == close(expected)


def test_every_form_of_input_gives_pytorchs_probabilities(trained, loaded):
    model, others = loaded("classification"), TEXTS[::-1]

    def check(answers, *columns):
        found = [list(answer["probabilities"].values()) for answer in answers]
        expected = softmax(text_logits(trained(), *columns, max_length=20), -1)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert [answer["probability"] for answer in answers] == [max(row) for row in found]

    series = pd.Series(TEXTS, index=range(90, 0, -10))
    rows = [{"text": text} for text in TEXTS]
    for given in (TEXTS, tuple(TEXTS), iter(TEXTS), np.array(TEXTS), series, rows):
        check(model(given), TEXTS)
    check(model(pd.DataFrame({"id": series.index, "text": series})), TEXTS)
    check([model(TEXTS[0]), model(rows[1])], TEXTS[:2])
    check([model(pd.Series({"id": "w3", "text": TEXTS[0]}))], TEXTS[:1])
    check(model(pd.Series({"a": TEXTS[0], "b": TEXTS[1]})), TEXTS[:2])
    check(model(pd.Series(["w1", None], dtype="string")), ["w1", ""])
    check([model((TEXTS[0], others[0])), model(TEXTS[1], others[1])], TEXTS[:2], others[:2])
    check(model(list(zip(TEXTS, others, strict=True))), TEXTS, others)
    check(model("w1", series), ["w1"] * 9, TEXTS)
    assert model([]) == model(pd.DataFrame({"text": []})) == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((["w1", 5],), "row 2: 'text' is 5, but it must be text"),
        ((["w1", ("w1", "w2")],), "or for each a pair"),
        ((["w1"], ["w1", "w2"]), "of one length"),
        (([{"text": "w1"}, {"id": 2}],), "Item 2 of the input has no 'text'"),
        (({"w1", "w2"},), "of type set"),
        (({"body": ["w1"]},), "which column holds the text"),
    ],
)
def test_bad_input_is_named(loaded, given, message):
    with pytest.raises(UsageError, match=message):
        loaded("classification")(*given)


@pytest.mark.slow_on_jax
def test_a_task_that_takes_one_text_or_two_gets_no_other_number(loaded):
    with pytest.raises(UsageError, match="takes a pair"):
        loaded("qa")(["w1 ?", "w2"])
    with pytest.raises(UsageError, match="takes one text"):
        loaded("embedding")(("w1", "w2"))
    assert loaded("embedding")("w1") == loaded("embedding")({"text": ["w1"]})[0]


def test_threads_get_their_own_answers(loaded):
    model, texts = loaded("classification"), tiny.sentences(200, longest=25)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(model, texts)) == close(list(map(model, texts)))


def test_it_prints_nothing_writes_nothing_and_traces_no_more(
    tiny_model, tmp_path, monkeypatch, capfd
):
    folder = tiny_model("bert", "ForTokenClassification", num_hidden_layers=1)  # tags with no names
    before = os.listdir(folder)
    monkeypatch.chdir(tmp_path)
    capfd.readouterr()
    model = tpukit.load(folder, **EXACT)
    monkeypatch.delattr(answering.padded, "rows_of")  # which only tracing calls
    for size in (0, 1, 13, 18):
        assert len(model(" ".join(tiny.WORDS[:size]))["prediction"]) == size
    assert capfd.readouterr() == ("", "")
    assert (os.listdir(tmp_path), os.listdir(folder)) == ([], before)


@pytest.mark.slow_on_jax
def test_single_words_are_texts_and_lists_are_their_words(loaded):
    model = loaded("tagging")
    assert [answer["words"] for answer in model(tiny.WORDS)] == [[word] for word in tiny.WORDS]
    assert len(model(pd.DataFrame({"text": tiny.WORDS, "sentence_id": 1}))) == len(tiny.WORDS)
    words = ["w1", "w2."]
    assert model([words])[0]["words"] == model({"tokens": words})["words"] == words
    with pytest.raises(UsageError, match="not a pair"):
        model("w1 w2", "w3")


@pytest.mark.slow_on_jax
def test_bfloat16_is_close(trained, loaded):
    narrow = tpukit.load(trained(), **{**EXACT, "precision": "bfloat16"})(TEXTS[0])["probabilities"]
    exact = loaded("classification")(TEXTS[0])["probabilities"]
    assert exact != narrow == pytest.approx(exact, abs=0.02)


def test_flags_that_would_be_ignored_are_refused(trained):
    with pytest.raises(UsageError, match="does not take output_file"):
        tpukit.load(trained(), output_file="a.csv")
    with pytest.raises(UsageError, match="the task regression gives none"):
        tpukit.load(trained("regression"), top_k=2)

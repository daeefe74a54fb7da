"""Every task through the public calls: it learns, and its export answers in the task's own form."""

import random

import pytest

import tpukit
from tests import samples, tiny
from tests.pytorch import load_pytorch


def learnable(task):
    reviews = tiny.reviews(48)
    texts = reviews["text"]
    if task == "regression":
        return {"text": texts, "score": [float(label == "pos") for label in reviews["label"]]}
    if task == "multilabel":
        return {"text": texts, "labels": [["x", "y"] if "good" in t else [] for t in texts]}
    if task == "tagging":
        words = [random.Random(i).sample(t.split(), len(t.split())) for i, t in enumerate(texts)]
        tags = [["B-good" if word == "good" else "O" for word in each] for each in words]
        return {"tokens": words, "tags": tags}
    if task == "qa":
        data = samples.data("qa", 48)
        data["context"][::4] = ["w1 w2 w3"] * 12
        data["answers"][::4] = [{"text": [], "answer_start": []}] * 12
        return data
    return {"text": ["w1 w2 w3 w4 w5 w6"] * 48}


@pytest.mark.parametrize(
    ("task", "metric"),
    [
        ("regression", "pearson"),
        ("multilabel", "f1"),
        ("tagging", "f1"),
        ("qa", "f1"),
        ("mlm", "accuracy"),
    ],
)
def test_learns_exports_and_answers(tiny_model, tmp_path, task, metric):
    data, folder = learnable(task), tmp_path / "run"
    flags = {**samples.flags(task), "learning_rate": 5e-3, "max_steps": 150, "batch_size": 16}
    flags.update(device="cpu", precision="float32", output_dir=folder, from_scratch=task == "mlm")
    model = tiny_model(num_hidden_layers=1)
    results = tpukit.train(model=model, train_data=data, test_data=data, **flags)
    assert results["examples"] == 48
    assert results[metric] > 0.9
    load_pytorch(folder, task)

    if task == "mlm":
        data = {"text": ["w1 [MASK] w3 w4 [MASK] w6", "w1"]}
    answers = [
        x["prediction"] for x in tpukit.predict(model=folder, data=data, precision="float32")
    ]
    expected = {
        "regression": lambda: pytest.approx(data["score"], abs=0.3),
        "multilabel": lambda: data["labels"],
        "tagging": lambda: data["tags"],
        "qa": lambda: ["".join(each["text"]) for each in data["answers"]],
        "mlm": lambda: [["w2", "w5"], []],
    }
    assert answers == expected[task]()


@pytest.mark.parametrize(
    ("task", "data", "expected"),
    [
        ("tagging", {"text": ["", " "]}, [[], []]),
        ("qa", {"question": ["w1", ""], "context": ["", "good"]}, ["", "good"]),
        ("mlm", {"text": ["", "w1"]}, [[], []]),
    ],
)
def test_an_empty_text_has_an_answer(tiny_model, task, data, expected):
    model = tiny_model("bert", samples.HEADS[task])
    answers = tpukit.predict(model=model, task=task, data=data, device="cpu")
    assert [answer["prediction"] for answer in answers] == expected

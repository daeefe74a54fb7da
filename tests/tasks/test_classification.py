import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics


def score(encode, truth, guess, classes):
    data = {"text": ["w1"] * len(truth), "label": truth}
    task, records = encode("classification", data, labels=list(range(classes)))
    outputs = task.output(tf.one_hot(guess, classes), {"labels": tf.constant(truth)}).numpy()
    assert outputs.size == 3 * len(guess)  # what goes to the host does not grow with the classes
    return task.metrics(zip(records, outputs, strict=True), records.manifest)


@pytest.mark.parametrize(("classes", "drawn"), [(2, 2), (5, 4), (15_000, 30)])
def test_scores_are_those_of_scikit_learn(encode, classes, drawn):
    truth, noise = np.random.default_rng(0).integers(classes - drawn, classes, (2, 60))
    guess = np.r_[truth[:30], noise[30:]]
    scores = score(encode, truth, guess, classes)
    by_class = [each["f1"] for each in scores.pop("findings").by_class().values()]
    each_f1 = metrics.f1_score(truth, guess, labels=range(classes), average=None, zero_division=0)
    np.testing.assert_allclose(by_class, each_f1)
    assert scores == pytest.approx(
        {
            "examples": 60,
            "accuracy": metrics.accuracy_score(truth, guess),
            "f1": metrics.f1_score(truth, guess, average="binary" if classes == 2 else "macro"),
            "matthews": metrics.matthews_corrcoef(truth, guess),
        }
    )


def test_one_answer_for_everything_is_reported(encode):
    assert score(encode, [0, 1], [1, 1], 2)["sole_answer"] == "the class 1"
    assert "sole_answer" not in score(encode, [1, 1], [1, 1], 2)
    task, records = encode("multilabel", {"text": ["w1", "w2"], "labels": [["a"], ["b"]]})
    scored = zip(records, -np.ones((2, 1, 2)), strict=True)
    assert task.metrics(scored, records.manifest)["sole_answer"] == "no class"

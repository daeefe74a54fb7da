import numpy as np
import pytest

from tests import tiny


def question(context, *answers):
    found = {"text": list(answers), "answer_start": [context.index(each) for each in answers]}
    return {"question": ["w0"], "context": [context], "answers": [found]}


def pointing(records, span=None):
    """Logits that peak at each window's own label, or at `span`."""
    for record in records:
        yield record, np.eye(len(record["input_ids"]))[list(span or record["labels"])].T


def test_only_a_window_that_holds_the_whole_answer_points_at_it(encode):
    words = ["w1"] * 38 + ["Good", "w2", "W3", "w4", "bad"] + ["w1"] * 57
    data = question("  ".join(words), "Good  w2  W3  w4  bad")
    task, records = encode("qa", data, max_seq_length=44, doc_stride=20)
    assert [list(record["labels"]) for record in records] == [[0, 0], [21, 25], [0, 0], [0, 0]]
    assert records.manifest.lengths == {44: 4}
    (answer,) = task.decode(pointing(records))
    assert answer == {"prediction": "Good  w2  W3  w4  bad", "start": 152, "end": 173}


def test_a_long_question_is_cut_and_leaves_room_for_the_context(encode):
    data = {**question("w1 good", "good"), "question": [" ".join(tiny.WORDS)]}
    task, records = encode("qa", data, max_seq_length=16)
    assert records.manifest.counts["truncated"] == 1
    assert next(task.decode(pointing(records)))["prediction"] == "good"


@pytest.mark.parametrize(
    ("span", "exact_match", "f1"),
    [((3, 6), 1, 1), ((4, 4), 0, 2 / 3), ((7, 7), 1, 1), ((3, 7), 0, 0.8)],
)
def test_scores_ignore_case_articles_and_punctuation(encode, span, exact_match, f1):
    task, records = encode("qa", question("The good W1 . bad", "good W1", "bad"))
    scores = task.metrics(pointing(records, span), records.manifest)
    assert scores == pytest.approx({"examples": 1, "exact_match": exact_match, "f1": f1})

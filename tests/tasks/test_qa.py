import numpy as np
import pytest

import tpukit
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
    errors = scores.pop("findings").worst
    assert scores == pytest.approx({"examples": 1, "exact_match": exact_match, "f1": f1})
    assert [each.severity for each in errors] == pytest.approx([] if exact_match else [1 - f1])
    assert all(each.truth.startswith("an answer of ") for each in errors)
    assert all(each.guess.startswith("characters ") for each in errors)


def answer_of(task, records, span=None):
    (answer,) = task.decode(pointing(records, span))
    return answer["prediction"]


def test_an_answer_may_be_as_long_as_those_of_the_training_data(encode, tmp_path):
    clause = " ".join(tiny.WORDS)
    data = question(f"good {clause} bad", clause)
    task, records = encode("qa", data)
    assert answer_of(task, records) != clause
    task = task.having_studied(task.study(records))
    assert answer_of(task, records) == clause

    tiny.config(**task.head_config()).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert answer_of(*encode("qa", data, str(tmp_path))) == clause
    assert len(answer_of(*encode("qa", data, str(tmp_path), max_answer_length=5)).split()) <= 5


def test_answers_that_no_window_holds_are_counted(encode, capsys):
    clause = " ".join(tiny.WORDS)
    encode("qa", question(clause, clause), max_seq_length=20)
    assert "No one window holds 1 answer" in capsys.readouterr().err


@pytest.mark.parametrize(("truth", "f1"), [("北京", 2 / 3), ("北京大学。", 1), ("上海", 0)])
def test_text_without_spaces_is_scored_by_character(encode, truth, f1):
    task, records = encode("qa", question("他在北京大学。上海", truth))
    assert answer_of(task, records, (5, 8)) == "北京大学"
    assert task.metrics(pointing(records, (5, 8)), records.manifest)["f1"] == pytest.approx(f1)


@pytest.mark.parametrize("answer", ["cafe\u0301", "\U0001f469\u200d\U0001f680"])
def test_a_span_covers_whole_characters(encode, byte_level_model, answer):
    data = question(f"w1 {answer} w2", answer[:-1])
    assert answer_of(*encode("qa", data)) == answer
    assert answer_of(*encode("qa", data, byte_level_model)) == answer


@pytest.mark.parametrize("starts", [[3, -1], [99, 3]])
def test_one_sound_answer_is_enough(encode, starts):
    texts = ["good" if start == 3 else "good bad" for start in starts]
    data = {**question("w1 good w2"), "answers": [{"text": texts, "answer_start": starts}]}
    assert answer_of(*encode("qa", data)) == "good"


def test_an_answer_off_its_offset_is_not_trained_on_but_is_scored(encode, tiny_model, tmp_path):
    answers = [{"text": ["good"], "answer_start": [start]} for start in (3, 4)]
    data = {"question": ["w0"] * 2, "context": ["w1 good w2"] * 2, "answers": answers}
    prepared = tpukit.prepare(model=tiny_model(), task="qa", data=data, output_dir=tmp_path / "r")
    assert prepared["examples"] == 1
    task, records = encode("qa", data)
    assert [list(record["labels"]) for record in records] == [[4, 4], [-1, -1]]
    scores = task.metrics(pointing(records, (4, 4)), records.manifest)
    assert scores.pop("findings").wrong == 0
    assert scores == {"examples": 2, "exact_match": 1, "f1": 1}

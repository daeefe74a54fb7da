"""What --validation_split holds out, and how many held-out texts occur in training."""

import json
import random
import tracemalloc
from collections import Counter

import pytest

import tpukit
from tests import samples, tiny
from tpukit.config import TASKS, Config
from tpukit.data import duplicates
from tpukit.data.duplicates import Overlap
from tpukit.data.preparing import Request, usable_chunks
from tpukit.errors import UsageError
from tpukit.jobs.held_out import HeldOut, find_inputs
from tpukit.jobs.job import Job

TO_TRAIN, TO_SCORE = Request(True, labelled=True), Request(False, labelled=True)


@pytest.fixture
def inputs(tiny_model):
    def inputs(data=None, test=None, **flags):
        job = Job(Config.from_options(model=tiny_model(), **flags))
        train, others = find_inputs(job, data, None, test)
        return job, train, *others.values()

    return inputs


@pytest.fixture
def split(inputs):
    """The indices of the rows on each side."""

    def split(data, share=0.2, **flags):
        job, *sides = inputs(data, validation_split=share, **flags)
        passes = (usable_chunks(side.source, job.task, Request(True, None))[0] for side in sides)
        return [[n - 1 for chunk in chunks for n in chunk.numbers] for chunks in passes]

    return split


def labelled(**sizes):
    labels = [name for name, size in sizes.items() for _ in range(size)]
    return {"text": [f"ticket {index}" for index in range(len(labels))], "label": labels}


def test_each_class_gives_its_share_and_keeps_a_text(split):
    data = labelled(a=500, b=50, c=10, d=5, e=1)
    train, held = split(data)
    assert sorted(train + held) == list(range(566))
    assert Counter(data["label"][i] for i in held) == {"a": 100, "b": 10, "c": 2, "d": 1}
    train, _ = split(data, share=0.99)
    assert {data["label"][i] for i in train} == set("abcde")


def test_classes_too_small_for_a_row_each_take_turns(split):
    data = labelled(**{f"c{number}": 3 for number in range(500)})
    _, held = split(data, share=0.1)
    assert len(held) == len({data["label"][i] for i in held}) == 150


def test_the_seed_decides_and_the_order_of_the_rows_does_not(split):
    data = labelled(a=60, b=40)
    backwards = {name: column[::-1] for name, column in data.items()}
    _, held = split(data)
    assert sorted(99 - index for index in split(backwards)[1]) == held
    assert len(set(held) & set(split(data, seed=1)[1])) < 10


def test_duplicates_stay_together_whatever_their_spelling_or_label(split):
    spellings = ("café {}", "CAFÉ  {} ", "cafe\u0301\n{}")
    texts = [each.format(number) for number in range(100) for each in spellings]
    _, held = split({"text": texts, "label": random.Random(0).choices("ab", k=300)})
    assert list(Counter(index // 3 for index in held).values()) == [3] * 20


@pytest.mark.parametrize("seed", range(8))
def test_a_text_that_is_most_of_the_data_does_not_swamp_the_share(split, seed):
    texts = ["thanks"] * 35 + [f"ticket {number}" for number in range(65)]
    _, held = split({"text": texts, "label": [0.5] * 100}, task="regression", seed=seed)
    assert len(held) == 20 and min(held) >= 35


@pytest.mark.parametrize("seed", range(4))
def test_rare_labels_among_several_are_on_both_sides(split, seed):
    labels = [["common", "rare"]] * 5 + [["common", "once"]] + [["common"]] * 74 + [[]] * 20
    data = {"text": labelled(a=100)["text"], "labels": labels}
    _, held = split(data, task="multilabel", seed=seed)
    assert Counter(name for i in held for name in labels[i]) == {"common": 16, "rare": 1}


def test_the_questions_of_one_context_stay_together(split):
    data = {name: column * 3 for name, column in samples.data("qa", 20).items()}
    data["question"] = [f"w{number} ?" for number in range(60)]
    _, held = split(data, task="qa")
    assert list(Counter(index % 20 for index in held).values()) == [3] * 4


@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_the_rows_of_one_query_stay_together(split, task):
    data = samples.search(60, negatives=1)
    data["query"] = data["query"][:20] * 3
    _, held = split(data, task=task)
    assert list(Counter(index % 20 for index in held).values()) == [3] * 4


def test_blank_lines_of_a_corpus_are_not_held_out(split):
    texts = [text for line in labelled(a=50)["text"] for text in (line, "")]
    _, held = split({"text": texts}, task="mlm")
    assert len(held) == 10 and all(texts[index] for index in held)


def test_tokenized_rows_are_duplicates_whatever_their_padding(split):
    ids = [[2, 11 + number, 3, *[0] * pads] for number in range(30) for pads in (0, 2)]
    _, held = split({"input_ids": ids, "label": [0, 0, 1, 1] * 15})
    assert list(Counter(index // 2 for index in held).values()) == [2] * 6


@pytest.mark.parametrize("task", TASKS)
def test_the_sides_hold_every_record_once_and_a_texts_windows_whole(inputs, task):
    def records(job, found):
        return Counter(tuple(each["input_ids"]) for each in job.records(found, TO_SCORE))

    data = samples.data(task, 40)
    job, train, held = inputs(data, validation_split=0.25, **samples.flags(task))
    whole = records(*inputs(data, **samples.flags(task)))
    assert records(job, held) and records(job, train) + records(job, held) == whole


def test_bad_rows_are_counted_and_listed_once(inputs, tmp_path):
    data = labelled(a=10, b=10)
    data["label"][3] = None
    job, *sides = inputs(data, validation_split=0.3, skip_bad_rows=True, output_dir=tmp_path)
    train, held = (
        job.records(*each).manifest for each in zip(sides, (TO_TRAIN, TO_SCORE), strict=True)
    )
    assert (train.examples, held.examples) == (13, 6)
    assert (train.counts["bad"], held.counts.get("bad")) == (1, None)
    assert json.loads((tmp_path / "skipped_train_rows.jsonl").read_text())["row"] == 4


def test_what_cannot_be_split_is_refused(inputs, split, tiny_model, tmp_path):
    with pytest.raises(UsageError, match="none of the 20 rows of the dict, with 2 different texts"):
        split({"text": ["w1", "w2"] * 10, "label": ["a", "b"] * 10})
    with pytest.raises(UsageError, match="a share between 0 and 1"):
        inputs(labelled(a=5), validation_split=10)
    with pytest.raises(UsageError, match="not both"):
        inputs(labelled(a=5), validation_split=0.1, validation_files="dev.csv")
    tpukit.prepare(model=tiny_model(), data=tiny.reviews(20), output_dir=tmp_path / "ready")
    with pytest.raises(UsageError, match="Give the files that it was prepared from"):
        inputs(train_files=tmp_path / "ready", validation_split=0.1)


def test_a_split_keeps_no_text_in_memory(inputs, tmp_path):
    def peak(rows):
        path = tmp_path / f"{rows}.txt"
        path.write_text("".join(f"{number} {'x' * 2000}\n" for number in range(rows)))
        _, _, held = inputs(train_files=path, task="mlm", validation_split=0.5)
        tracemalloc.start()
        assert sum(map(len, held.source.chunks())) == rows // 2
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(24_000) - peak(12_000) < 12_000 * 200


class TestOverlap:
    @pytest.fixture
    def overlap(self, inputs):
        def overlap(data, test, limit=None, **flags):
            job, train, found = inputs(data, test, **flags)
            request = Request(False, True, limit)
            held = HeldOut("test", found.source, request, job.records(found, request))
            return held.compared_with(job.task, train.source, job.records(train, TO_TRAIN)).overlap

        return overlap

    def test_texts_are_compared_and_not_their_tokens(self, overlap):
        test = {"text": ["Ticket  3", "ticket 3", "ticket 4", "ticket 99"], "label": list("abab")}
        found = overlap(labelled(a=5, b=5), test)
        assert found.describe("test") == "3 of 4 test texts also occur in training"

    def test_only_the_rows_that_are_scored_count(self, overlap):
        assert overlap(labelled(a=5, b=5), labelled(a=10, b=10), limit=4) == Overlap(2, 4)

    def test_prepared_records_are_compared_by_their_ids(self, overlap, tiny_model, tmp_path):
        data = {"text": ["w1 w2", "w3"], "label": ["a", "b"]}
        tpukit.prepare(model=tiny_model(), data=data, output_dir=tmp_path / "ready")
        test = {"text": ["w3", "w1", "w2 w1"], "label": list("aba")}
        assert overlap(None, test, train_files=tmp_path / "ready") == Overlap(1, 3)

    def test_a_pair_is_the_same_in_either_order(self, overlap):
        data = {"premise": ["w1", "w3"], "hypothesis": ["w2", "w4"], "label": ["a", "b"]}
        test = {"premise": ["w2", "w3"], "hypothesis": ["w1", "w5"], "label": ["a", "b"]}
        assert overlap(data, test) == Overlap(1, 2)

    def test_it_says_what_was_compared(self, overlap):
        found = overlap(samples.data("qa", 2), samples.data("qa", 3), task="qa").describe("test")
        assert found == "2 of 3 test rows have a context that also occurs in training"

    @pytest.mark.parametrize("cap", ["MOST_ROWS", "MOST_BYTES"])
    def test_a_count_that_is_not_of_all_the_training_data_says_so(self, overlap, monkeypatch, cap):
        monkeypatch.setattr(duplicates, cap, 10)
        found = overlap(labelled(a=5000, b=5000), labelled(a=1, b=1))
        assert found.compared < 10_000
        assert found.describe("test").endswith(f"in the first {found.compared:,} training rows")

import numpy as np
import pytest

from tests import tiny
from tpukit.tasks.tagging import entities


def answering(task, records, tags=None):
    """Logits that give each word its true tag, or `tags` for all of them."""
    table = task.lookup_table(records.manifest)
    for record in records:
        ids = [task.classes.index(tags) if tags else table[i] for i in record["labels"]]
        yield record, np.eye(task.outputs)[ids]


@pytest.mark.parametrize("doc_stride", [None, 0, 13])
def test_every_word_of_a_long_sentence_gets_a_tag(encode, doc_stride):
    words = [tiny.WORDS[i % 40] + "ing" * (i % 3 == 0) for i in range(50)]
    tags = ["O"] * 48 + ["B-x", "I-x"]
    data = {"tokens": [words], "tags": [tags]}
    task, records = encode("tagging", data, max_seq_length=16, doc_stride=doc_stride)

    assert max(records.manifest.lengths) == 16
    scored = [record["input_ids"][i] for record in records for i in record["positions"]]
    assert [tiny.VOCABULARY[i] for i in scored] == [word.removesuffix("ing") for word in words]
    assert list(task.decode(answering(task, records))) == [{"prediction": tags, "words": words}]
    assert task.metrics(answering(task, records), records.manifest)["recall"] == 1
    missed = task.metrics(answering(task, records, "O"), records.manifest)
    assert (missed["examples"], missed["recall"], missed["accuracy"]) == (1, 0, 0.96)


def test_numbered_tags_get_no_entity_scores_until_they_are_named(encode):
    data = {"tokens": [["w1", "w2", "w3"]], "ner_tags": [[0, 0, 1]]}
    task, records = encode("tagging", data)
    assert "f1" not in task.metrics(answering(task, records, "0"), records.manifest)
    task, records = encode("tagging", data, labels="O,B-x")
    assert task.metrics(answering(task, records, "O"), records.manifest)["f1"] == 0


def test_a_word_that_the_tokenizer_deletes_keeps_its_tag(encode):
    _, records = encode(
        "tagging", {"tokens": [["w1", "\u200d", "w2"]], "tags": [["O", "B-x", "O"]]}
    )
    (record,) = records
    assert (list(record["input_ids"]), list(record["positions"])) == ([2, 12, 1, 13, 3], [1, 2, 3])


def test_tokenized_input_is_scored_where_it_has_labels(encode):
    data = {"input_ids": [[2, 11, 7, 12, 3, 0]], "labels": [[-100, 1, -100, 0, -100, -100]]}
    (record,) = encode("tagging", data)[1]
    assert (list(record["positions"]), list(record["labels"])) == ([1, 3], [1, 0])


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a I-a O B-a B-a", {("a", 0, 1), ("a", 3, 3), ("a", 4, 4)}),
        ("I-a I-a I-b O I-b", {("a", 0, 1), ("b", 2, 2), ("b", 4, 4)}),
        ("B-a E-a I-a S-a", {("a", 0, 1), ("a", 2, 2), ("a", 3, 3)}),
        ("B-creative-work I-creative-work", {("creative-work", 0, 1)}),
        ("B I O B_a I_a", {("", 0, 1), ("a", 3, 4)}),
        ("NN NN", {("NN", 0, 0), ("NN", 1, 1)}),
    ],
)
def test_entities(tags, expected):
    assert entities(tags.split()) == expected

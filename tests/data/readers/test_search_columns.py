"""The columns of queries, documents and negatives, and BEIR's layout."""

import json

import pytest

from tpukit.data.chunk import Columns
from tpukit.data.readers import open_source
from tpukit.errors import UsageError


def read(data, form="search", split="train", **asked):
    (chunk,) = open_source(data, Columns(form=form, **asked), split).chunks(
        needs_label=asked.get("labelled", True)
    )
    return chunk


def table(names):
    return {name: ["1"] for name in names.split()}


@pytest.mark.parametrize(
    ("names", "text", "label"),
    [
        ("positive anchor", "anchor positive", None),
        ("id question answer", "question answer", None),
        ("query answer passage2 Negative_1 negative_2", "query answer Negative_1 negative_2", None),
        ("query pos neg pos_scores score", "query pos neg", None),
        ("query answer positive hard_negative", "query positive hard_negative", None),
        ("query document relevance", "query document", "relevance"),
        (
            "pair_ID sentence_A sentence_B relatedness_score",
            "sentence_A sentence_B",
            "relatedness_score",
        ),
        ("qid1 question1 question2 is_duplicate", "question1 question2", "is_duplicate"),
        ("id sentence1 sentence2", "sentence1 sentence2", None),
        ("query positive negative_text negative_id", "query positive negative_text", None),
        ("text category", "text", "category"),
    ],
)
def test_the_usual_names_are_recognised(names, text, label):
    columns = read(table(names)).columns
    assert (columns.text, columns.label) == (tuple(text.split()), label)


@pytest.mark.parametrize(
    ("names", "asked", "message"),
    [
        ("title body", {}, "which columns hold the query"),
        ("text label", {"form": "pairs"}, "which columns hold the query"),
        ("sentence1 sentence2 same", {}, "does every pair match"),
        ("premise hypothesis label", {}, "may hold classes"),
        ("question sentence label idx", {}, "may hold classes"),
        ("anchor positive label", {}, "may hold classes"),
        ("query document clicked", {}, "does every pair match"),
        ("query document negative label", {}, "not both"),
        ("query passage label target", {}, "does every pair match"),
        ("text", {}, "plainly the label"),
        ("query pos neg y", {"label": "y"}, "not both"),
        ("query passage", {"labelled": False}, "which one column"),
    ],
)
def test_doubtful_columns_are_asked_about(names, asked, message):
    with pytest.raises(UsageError, match=message):
        read(table(names), **asked)


def test_a_cell_may_hold_a_list_of_texts_or_none(tmp_path):
    path = tmp_path / "lists.csv"
    path.write_text("query,positive,negatives\nq,a,\"['b', 'c, d']\"\nr,\"['e', 'f']\",\n")
    assert read(path).texts == (["q", "r"], [["a"], ["e", "f"]], [["b", "c, d"], []])
    data = {"query": ["q", "r"], "docs": [["a", "b"], "c"], "labels": ["[1, 0.5]", 0]}
    assert read(data, "pairs").labels == [(1, 0.5), (0,)]
    with pytest.raises(UsageError, match=r"row 1: 'labels' is 1, but the row has 2 documents"):
        read({**data, "labels": [1, 0]}, "pairs")


@pytest.mark.parametrize("name", ["", "queries.jsonl", "qrels/test.tsv"])
def test_beir_s_files_give_the_pairs_that_match(tmp_path, name):
    files = {
        "queries": [{"_id": 1, "text": "q"}, {"_id": "2", "text": "unjudged"}],
        "corpus": [{"_id": "a", "title": "T", "text": "x"}, {"_id": "b", "title": "", "text": "y"}],
    }
    for kind, rows in files.items():
        (tmp_path / f"{kind}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "qrels").mkdir()
    qrels = tmp_path / "qrels/test.tsv"
    qrels.write_bytes(
        b"\xef\xbb\xbfquery-id\tcorpus-id\tscore\r\n1\ta\t2\r\n1\tb\t1\r\n2\ta\t0\r\n"
    )
    chunk = read(tmp_path / name, split="test")
    assert (chunk.texts, chunk.labels) == ((["q", "q"], [["T x"], ["y"]]), [(2,), (1,)])
    assert chunk.ids == [["1", "a"], ["1", "b"]]
    assert read(tmp_path / name, "pairs", "test").labels == [(2,), (1,), (0,)]
    with pytest.raises(UsageError, match=r"There is no .*dev\.tsv"):
        read(tmp_path, split="validation")
    qrels.write_text("1\tc\t1\n")
    with pytest.raises(UsageError, match=r"line 1: .*corpus.jsonl has no _id 'c'"):
        read(tmp_path / name, split="test")


def test_a_file_s_plain_roles_come_before_a_model_s_columns():
    for trained in (("text",), ("query", "text")):
        found = read(table("query text positive"), remembered=Columns(trained))
        assert found.columns.text == ("query", "positive")

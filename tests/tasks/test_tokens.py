"""What all tasks share: special tokens, added tokens and very long texts."""

import shutil

import numpy as np
import pytest
import transformers

import tpukit
from tests import runs, tiny
from tests.pytorch import load_pytorch
from tpukit.data import pieces
from tpukit.errors import UsageError

LONG = " ".join(tiny.sentences(40)) + " good"


def as_lists(records):
    return [{name: list(values) for name, values in record.items()} for record in records]


def test_padding_is_the_tokenizers_whatever_the_config_says(encode):
    data = {"input_ids": [[2, 11, 3, 0, 0]], "labels": [0.5]}
    (record,) = encode("regression", data, config_overrides="pad_token_id=11")[1]
    assert record["input_ids"] == [2, 11, 3]


@pytest.mark.parametrize(("last", "kept"), [(3, 3), (20, 13)])
def test_cutting_keeps_the_last_token_only_if_it_is_special(encode, last, kept):
    data = {"input_ids": [[2, 11, 12, 13, 14, last]], "labels": [0.5]}
    (record,) = encode("regression", data, max_seq_length=4)[1]
    assert record["input_ids"] == [2, 11, 12, kept]


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize(
    ("task", "data"),
    [
        ("regression", {"text": [LONG, "w1"]}),
        ("regression", {"premise": ["w1"], "hypothesis": [LONG]}),
        ("mlm", {"text": [LONG, "w1"]}),
        ("tagging", {"text": [LONG, "w1"]}),
        ("tagging", {"tokens": [LONG.split()]}),
        ("qa", {"question": ["w1"], "context": [LONG]}),
    ],
)
def test_a_long_text_gives_the_same_records_from_short_pieces(
    encode, byte_level_model, monkeypatch, tmp_path, family, task, data
):
    model = byte_level_model if family == "roberta" else None
    flags = {"labelled": task == "mlm", "max_seq_length": 16}
    _, whole = encode(task, data, model, **flags)
    monkeypatch.setattr(pieces, "PIECE", 64)
    _, pieced = encode(task, data, model, **flags, cache_dir=tmp_path / "other")
    assert as_lists(pieced) == as_lists(whole)
    assert pieced.manifest.counts == whole.manifest.counts


@pytest.mark.parametrize(("unit", "most"), [("w1 ", 2**16), ("w", 2**20)])
def test_only_the_start_of_a_huge_text_is_tokenized(encode, unit, most):
    task, _ = encode("regression", {"text": ["w1"]}, labelled=False)
    shortened = set()
    heads = task.tokenizing.heads(["w1", unit * 2_000_000], shortened)
    assert (list(map(len, heads)), shortened) == ([2, most], {1})


def test_added_tokens_grow_the_embeddings(tiny_model, tmp_path):
    model = tiny_model("bert", "ForMaskedLM", num_hidden_layers=1)
    tokenizer, run = tiny.tokenizer(), tmp_path / "run"
    tokenizer.add_tokens(["[E1]", "[/E1]"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    flags = {"task": "mlm", "max_steps": 1, "learning_rate": 0, "device": "cpu"}
    flags.update(tokenizer=tmp_path / "tokenizer", max_seq_length=20, output_dir=run)
    tpukit.train(model=model, train_data={"text": ["[E1] w1 [/E1] w2"]}, **flags)

    before, after = (
        runs.weights(x)["bert.embeddings.word_embeddings.weight"] for x in (model, run)
    )
    np.testing.assert_array_equal(after[:-2], before)
    assert np.abs(after[-2:] - before.mean(0)).max() < 0.1
    assert (after[-1] != after[-2]).all()
    assert load_pytorch(run, "mlm").config.vocab_size == len(tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(run).model_max_length == 20


def test_a_larger_vocabulary_is_not_taken_for_added_tokens(encode, byte_level_model, tmp_path):
    folder = shutil.copytree(byte_level_model, tmp_path / "model")
    tiny.config("roberta").save_pretrained(folder)
    with pytest.raises(UsageError, match="261 tokens and the model only 51"):
        encode("mlm", {"text": ["w1"]}, str(folder))


def test_raw_text_to_tag_has_the_tokens_that_its_words_were_learned_by(encode, byte_level_model):
    raw, split = (
        [list(x["input_ids"]) for x in encode("tagging", data, byte_level_model, labelled=False)[1]]
        for data in (
            {"text": ["  Ann  went\n\nto\tParis "]},
            {"tokens": [["Ann", "went", "to", "Paris"]]},
        )
    )
    assert raw == split

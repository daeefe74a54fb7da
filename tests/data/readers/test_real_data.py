"""Public data sets, as they were published, against the counts in their SOURCES.md."""

import collections

import pytest

from tpukit.data import tfrecord

SICK = ("NEUTRAL", "ENTAILMENT", "CONTRADICTION")


@pytest.mark.parametrize(
    ("name", "labels", "counts"),
    [
        ("sst2/train.tsv", "01", (29_780, 37_569)),
        ("sst2/dev.tsv", "01", (428, 444)),
        ("mrpc/train.tsv", "01", (1_194, 2_474)),
        ("mrpc/dev.tsv", "01", (129, 279)),
        ("sick/SICK_train.txt", SICK, (2_536, 1_299, 665)),
        ("sick/SICK_trial.txt", SICK, (282, 144, 74)),
        ("sick/SICK_test_annotated.txt", SICK, (2_793, 1_414, 720)),
        ("tfrecord_google_bert/train.tf_record", (0, 1), (1_194, 2_474)),
        ("tfrecord_google_bert/eval.tf_record", (0, 1), (129, 279)),
    ],
)
def test_label_counts(read, shared_data, name, labels, counts):
    found = collections.Counter(example[-1] for example in read(shared_data / name))
    assert found == dict(zip(labels, counts, strict=True))


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("train.tf_record", 195_290), ("eval.tf_record", 21_723), ("tf_examples.tfrecord", 6_207)],
)
def test_token_counts(read, shared_data, name, tokens):
    examples = read(shared_data / "tfrecord_google_bert" / name)
    assert sum(sum(mask) for _, mask, *_ in examples) == tokens


def test_pretraining_records(read, shared_data):
    path = shared_data / "tfrecord_google_bert/tf_examples.tfrecord"
    examples = read(path, label="next_sentence_labels")
    assert collections.Counter(example[-1] for example in examples) == {0: 28, 1: 32}
    assert sum(example[0].count(103) for example in examples) == 722
    with path.open("rb") as stream:
        records = map(tfrecord.Example.FromString, tfrecord.read_records(stream, path.name))
        weights = [each.features.feature["masked_lm_weights"].float_list.value for each in records]
    assert sum(map(sum, weights)) == 922


@pytest.mark.parametrize("name", ["train.tsv", "dev.tsv"])
def test_mrpc_keeps_every_quote(read, shared_data, name):
    path = shared_data / "mrpc" / name
    quotes = sum((first + second).count('"') for first, second, _ in read(path))
    assert quotes == path.read_bytes().count(b'"')


@pytest.mark.parametrize(
    ("name", "lines", "words"),
    [("valid.txt", 3_760 - 1_299, 213_886), ("test.txt", 4_358 - 1_467, 241_211)],
)
def test_wikitext(read, shared_data, name, lines, words):
    texts = [text for (text,) in read(shared_data / "wikitext2" / name)]
    assert (len(texts), sum(len(text.split()) for text in texts)) == (lines, words)

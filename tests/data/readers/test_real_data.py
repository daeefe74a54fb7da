"""Public data sets, as they were published, against the counts in their SOURCES.md."""

import collections
import itertools

import pytest

from tpukit.data import tfrecord
from tpukit.data.chunk import Columns
from tpukit.data.readers import open_source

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


@pytest.mark.parametrize(
    ("name", "sentences", "words", "entities"),
    [
        ("wnut17train.conll", 3_394, 62_730, (221, 140, 264, 548, 660, 142)),
        ("emerging.dev.conll", 1_009, 15_733, (34, 105, 39, 74, 470, 114)),
        ("emerging.test.annotated", 1_287, 23_394, (66, 142, 165, 150, 429, 127)),
    ],
)
def test_wnut(read, shared_data, name, sentences, words, entities):
    texts, tags = zip(*read(shared_data / "wnut17" / name, form="tags"), strict=True)
    starts = collections.Counter(tag for tag in itertools.chain(*tags) if tag.startswith("B-"))
    assert (len(texts), sum(map(len, texts))) == (sentences, words)
    assert tuple(count for _, count in sorted(starts.items())) == entities


def test_xquad(shared_data):
    chunks = list(
        open_source(shared_data / "xquad/xquad.en.json", Columns(form="answers")).chunks()
    )
    assert len({each for chunk in chunks for each in chunk.ids}) == 1_190
    assert len({context for chunk in chunks for context in chunk.texts[1]}) == 240
    assert [len(answers) for chunk in chunks for answers in chunk.labels] == [1] * 1_190


def test_sick_relatedness(read, shared_data):
    scores = [float(row[-1]) for row in read(shared_data / "sick/SICK_train.txt", form="number")]
    assert (len(scores), min(scores), max(scores)) == (4_500, 1, 5)


def test_masked_records(shared_data):
    path = shared_data / "tfrecord_google_bert/tf_examples.tfrecord"
    (chunk,) = open_source(path, Columns(form="none")).chunks()
    weights = chunk.tokens["masked_lm_weights"]
    assert (chunk.labels, weights.dtype.kind, weights.sum()) == (None, "i", 922)
    assert chunk.tokens["masked_lm_positions"].shape == chunk.tokens["masked_lm_ids"].shape

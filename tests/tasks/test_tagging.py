import re

import numpy as np
import pytest
import tokenizers
import transformers

import tpukit
from tests import tiny
from tools.bench.race import samples
from tpukit.errors import UsageError
from tpukit.tasks.entities import Scheme

EXACT = {"device": "cpu", "precision": "float32"}


def answering(task, records, tags=None):
    """Logits that give each word its true tag, or `tags` for all of them."""
    table = task.lookup_table(records.manifest)
    for record in records:
        ids = [task.classes.index(tags) if tags else table[i] for i in record["labels"]]
        yield record, np.eye(task.head.outputs)[ids]


@pytest.mark.parametrize("doc_stride", [None, 0, 13])
def test_every_word_of_a_long_sentence_gets_a_tag(encode, doc_stride):
    words = [tiny.WORDS[i % 40] + "ing" * (i % 3 == 0) for i in range(50)]
    tags = ["O"] * 48 + ["B-x", "I-x"]
    data = {"tokens": [words], "tags": [tags]}
    task, records = encode("tagging", data, max_seq_length=16, doc_stride=doc_stride)

    assert max(records.manifest.lengths) == 16
    scored = [record["input_ids"][i] for record in records for i in record["positions"]]
    assert [tiny.VOCABULARY[i] for i in scored] == [word.removesuffix("ing") for word in words]
    (answer,) = task.decode(answering(task, records))
    assert (answer["prediction"], answer["words"]) == (tags, words)
    (entity,) = answer["entities"]
    assert entity["text"] == " ".join(words)[entity["start"] : entity["end"]] == "w8ing w9"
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
        ("I-a E-a E-a", {("a", 0, 1), ("a", 2, 2)}),
        ("B-a I-a L-a U-a", {("a", 0, 2), ("a", 3, 3)}),
        ("b.a m.a e.a w.a", {("a", 0, 2), ("a", 3, 3)}),
        ("B M E S", {("", 0, 2), ("", 3, 3)}),
        ("B-creative-work I-creative-work X [SEP]", {("creative-work", 0, 1)}),
        ("B I O B_a I_a", {("", 0, 1), ("a", 3, 4)}),
        ("ORG-B ORG-I O a-b_B a-b_E LOC-S", {("ORG", 0, 1), ("a-b", 3, 4), ("LOC", 5, 5)}),
        ("PER PER O LOC PER", {("PER", 0, 1), ("LOC", 3, 3), ("PER", 4, 4)}),
    ],
)
def test_entities(tags, expected):
    assert Scheme.of(tags.split()).entities(tags.split()) == expected


@pytest.mark.parametrize(
    "tags", ["NN VB", "O ORG-start ORG-more", "O BPER IPER", "O BEGIN INSIDE", "O B-a LOC", "O X"]
)
def test_an_unknown_scheme_gets_no_entity_scores(encode, tags):
    data = {"tokens": [["w1"] * len(tags.split())], "tags": [tags.split()]}
    task, records = encode("tagging", data)
    scores = task.metrics(answering(task, records), records.manifest)
    assert (scores.keys() - {"findings"}, scores["accuracy"]) == ({"examples", "accuracy"}, 1)


def test_a_suffixed_entity_that_is_one_word_too_long_is_wrong(encode):
    truth, guess = ["O", "ORG-B", "ORG-I", "O"], ["O", "ORG-B", "ORG-I", "ORG-I"]
    task, records = encode("tagging", {"tokens": [["w1"] * 4], "tags": [truth]})
    logits = np.eye(task.head.outputs)[list(map(task.classes.index, guess))]
    scores = task.metrics(zip(records, [logits], strict=True), records.manifest)
    assert (scores["accuracy"], scores["f1"]) == (0.75, 0)


def test_a_tag_that_only_the_test_data_has_is_a_miss_with_no_loss(tiny_model):
    model = tiny_model("bert", "ForTokenClassification", labels=("O", "B-x"))
    words = ["w1", "w2", "w3"]

    def evaluate(*tags):
        return tpukit.evaluate(model=model, data={"tokens": [words], "tags": [tags]}, **EXACT)

    missed, skipped = evaluate("O", "B-x", "I-y"), evaluate("O", "B-x", "-100")
    assert missed["accuracy"] == pytest.approx(skipped["accuracy"] * 2 / 3)
    assert missed["recall"] == skipped["recall"] / 2
    assert missed["loss"] == pytest.approx(skipped["loss"])
    with pytest.raises(UsageError, match="is not one of the model's"):
        evaluate("NN", "NN", "VB")


def test_tagging_every_word_alike_is_noticed(encode):
    task, records = encode("tagging", {"tokens": [["w1", "w2"]], "tags": [["O", "B-x"]]})
    scores = task.metrics(answering(task, records, "O"), records.manifest)
    assert scores["sole_answer"] == "the tag O"


@pytest.mark.parametrize(
    ("ids", "tagged"),
    [([2, 11, 12], [11, 12]), ([11, 12, 3], [11, 12]), ([2, 11, 3, 1, 4, 3], [11, 1, 4])],
)
def test_the_tokenizer_says_which_ids_get_no_tag(encode, ids, tagged):
    (record,) = encode("tagging", {"input_ids": [ids]}, labelled=False)[1]
    assert [record["input_ids"][i] for i in record["positions"]] == tagged
    assert (record["input_ids"][0], record["input_ids"][-1]) == (2, 3)


def test_ids_without_special_tokens_are_cut_into_windows_whole(encode):
    ids = list(range(11, 41))
    _, records = encode("tagging", {"input_ids": [ids]}, labelled=False, max_seq_length=8)
    assert [record["input_ids"][i] for record in records for i in record["positions"]] == ids
    assert max(records.manifest.lengths) == 8


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("An office  (New York) .", ["An", "office", "(", "New", "York", ")", "."]),
        ("他在Tolby コーヒ ที่นี่", ["他", "在", "Tolby", "コ", "ー", "ヒ", "ที่", "นี่"]),
        ("cafe\u0301 \U0001f469\u200d\U0001f680", ["cafe\u0301", "\U0001f469\u200d\U0001f680"]),
        (" ", []),
    ],
)
def test_raw_text_is_split_by_the_tokenizer(encode, byte_level_model, family, text, words):
    model = byte_level_model if family == "roberta" else None
    task, records = encode("tagging", {"text": [text, "w1"]}, model, labelled=False)
    scored = ((record, np.ones((len(record["positions"]), 2))) for record in records)
    answer, _ = task.decode(scored)
    assert (answer["words"], len(answer["prediction"])) == (words, len(words))


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize(
    ("text", "tags", "spans"),
    [
        ("We opened an office (New York).", "OOOOOBIO", [(21, 29)]),
        ("他在北京 ,  北京", "OOBIOBB", [(2, 4), (8, 9), (9, 10)]),
        ("  ab ab  \U0001f600 ab", "OIIB", [(5, 10), (11, 13)]),
    ],
)
def test_entities_have_the_characters_of_the_raw_text(
    encode, byte_level_model, family, text, tags, spans
):
    model = byte_level_model if family == "roberta" else None
    task, records = encode("tagging", {"text": [text]}, model, labelled=False, labels="O,B-x,I-x")
    (record,) = records
    chosen = ["OBI".index(tag) for tag in tags.ljust(len(record["positions"]), "O")]
    chances = np.array([[0.8, 0.1, 0.1], [0.2, 0.6, 0.2], [0.05, 0.05, 0.9]])[chosen]
    (answer,) = task.decode([(record, np.log(chances) + 3)])
    scores = {"BI": 0.75, "B": 0.6, "II": 0.9}
    assert answer["entities"] == [
        {"text": text[a:b], "type": "x", "start": a, "end": b, "score": pytest.approx(scores[run])}
        for (a, b), run in zip(spans, re.findall("[BI]I*", tags), strict=True)
    ]


def test_an_export_gives_transformers_the_tokens_that_it_was_trained_on(
    encode, byte_level_model, tmp_path
):
    words = ["Mara", "Quill", "sings"]
    data = {"tokens": [words], "tags": [["B-x", "I-x", "O"]]}
    (record,) = encode("tagging", data, byte_level_model)[1]
    flags = {"from_scratch": True, "max_seq_length": 24, "max_steps": 1, **EXACT}
    run = tmp_path / "run"
    tpukit.train(model=byte_level_model, task="tagging", train_data=data, output_dir=run, **flags)
    tokenizer, trained = transformers.AutoTokenizer.from_pretrained(run), record["input_ids"]
    assert tokenizer(words, is_split_into_words=True).input_ids == trained
    running = tokenizers.Tokenizer.from_file(str(run / "tokenizer.json")).encode("Mara Quill")
    assert running.ids[:-1] == trained[:12]
    assert running.word_to_chars(0) == (0, 4)
    assert len(tokenizer("a" * 50, truncation=True).input_ids) == 24


@pytest.mark.slow
def test_a_published_tagger_finds_places_in_raw_text_and_in_unclosed_ids():
    def predict(**data):
        return tpukit.predict(model="dslim/bert-base-NER", data=data, **EXACT)[0]

    answer = predict(text=["We opened an office (New York)."])
    tagged = dict(zip(answer["words"], answer["prediction"], strict=True))
    assert {word: tag for word, tag in tagged.items() if tag != "O"} == {
        "New": "B-LOC",
        "York": "I-LOC",
    }
    assert [list(x.values())[:4] for x in answer["entities"]] == [["New York", "LOC", 21, 29]]
    assert predict(input_ids=[[101, 1124, 2491, 1107, 2123]])["prediction"] == [*"OOO", "B-LOC"]


@pytest.mark.slow
def test_entities_in_raw_text_are_those_of_transformers_pipeline(shared_data):
    rows = samples.read(shared_data / "wnut17/emerging.test.annotated", "tagging")
    texts, model = [" ".join(row["tokens"]) for row in rows], "dslim/bert-base-NER"
    pipeline = transformers.pipeline("ner", model, aggregation_strategy="first", device="cpu")
    for answer, theirs in zip(tpukit.load(model, **EXACT)(texts), pipeline(texts), strict=True):
        assert [(x["type"], x["start"], x["end"], x["score"]) for x in answer["entities"]] == [
            (x["entity_group"], x["start"], x["end"], pytest.approx(float(x["score"]), abs=1e-4))
            for x in theirs
        ]


def test_an_unscored_word_may_be_marked_by_a_float(encode):
    (record,) = encode("tagging", {"tokens": [["w1", "w2", "w3"]], "tags": [[1.0, -100.0, 0.0]]})[1]
    assert (record["positions"], record["labels"]) == ([1, 3], [1, 0])

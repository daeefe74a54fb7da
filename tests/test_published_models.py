"""Full-size models from the Hub on real data, against PyTorch."""

import csv
import json
import os
import statistics
import string

import numpy as np
import pytest
import torch
import transformers

import tpukit
from tests.pytorch import load_pytorch, text_logits
from tests.training.rig import Rig
from tools.bench.race import samples
from tpukit.data.chunk import Columns
from tpukit.data.readers import open_source
from tpukit.hub.export import export

pytestmark = pytest.mark.slow
EXACT = {"precision": "float32", "device": "cpu"}
MODERNBERT = "answerdotai/ModernBERT-base"


def read_tsv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "sentence-transformers/all-mpnet-base-v2",
        MODERNBERT,
    ],
)
def test_logits_after_loading_and_after_exporting(shared_data, tmp_path, name):
    data = {name: column[:3] for name, column in read_tsv(shared_data / "mrpc/dev.tsv").items()}
    data["#1 String"][0] *= 19  # long enough for a band
    pairs = data["#1 String"], data["#2 String"]
    flags = {"task": "classification", "max_seq_length": 512, "packing": False}
    rig = Rig(data, model=name, lora_rank=1, **flags)  # adapters start at zero, and spare memory
    packed = next(rig.packed())
    by_example = np.argsort(packed["slot_examples"][packed["slot_examples"] > 0])
    ours = rig.logits(packed)[by_example]
    export(str(tmp_path), rig.network, rig.tokenizer, rig.task.head_config(), {})

    # The Hub's own weights, loaded by PyTorch, with only the new head taken from the export.
    kind = transformers.AutoModelForSequenceClassification
    original, info = kind.from_pretrained(name, output_loading_info=True)
    exported = load_pytorch(tmp_path, "classification").state_dict()
    original.load_state_dict({key: exported[key] for key in info["missing_keys"]}, strict=False)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        *pairs, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        loaded = original.eval()(**inputs).logits.numpy()
    errors = [np.abs(ours - theirs).max() for theirs in (loaded, text_logits(tmp_path, *pairs))]
    print(name, errors)
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        os.environ.get(
            "TPUKIT_SST2_MODEL", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        )
    ],
)
def test_sst2_accuracy(shared_data, name):
    path = shared_data / "sst2/dev.tsv"
    data = read_tsv(path)
    theirs = np.mean(text_logits(name, data["sentence"]).argmax(-1) == np.array(data["label"], int))
    ours = tpukit.evaluate(model=name, test_files=path, **EXACT)["accuracy"]
    print(name, ours, theirs)
    assert ours == pytest.approx(theirs, abs=1e-9)
    assert ours > 0.89


def test_mrpc_text_and_googles_records_are_the_same_examples(shared_data):
    model = {"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
    text, records = (
        tpukit.evaluate(**model, test_files=shared_data / name, max_seq_length=128)
        for name in ("mrpc/dev.tsv", "tfrecord_google_bert/eval.tf_record")
    )
    print(text, records)
    assert text == pytest.approx(records)
    assert text["examples"] == 408


def test_loss_on_masked_records(shared_data):
    name, path = (
        "google-bert/bert-base-uncased",
        shared_data / "tfrecord_google_bert/tf_examples.tfrecord",
    )
    (chunk,) = open_source(path, Columns(form="none")).chunks()
    found = {key: torch.tensor(np.array(rows, np.int64)) for key, rows in chunk.tokens.items()}
    positions, ids, weights = (
        found.pop(f"masked_lm_{key}") for key in ("positions", "ids", "weights")
    )
    labels = torch.full_like(found["input_ids"], -100)
    labels.scatter_(1, positions, torch.where(weights > 0, ids, -100))
    with torch.no_grad():
        theirs = transformers.AutoModelForMaskedLM.from_pretrained(name)(
            **found, labels=labels
        ).loss
    ours = tpukit.evaluate(model=name, task="mlm", test_files=path, **EXACT)["loss"]
    print(ours, theirs.item())
    assert ours == pytest.approx(theirs.item(), abs=1e-4)


def test_modernberts_loss_on_wikitext(shared_data):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODERNBERT)
    corpus = samples.read(shared_data / "wikitext2/valid.txt", "mlm")
    documents = samples.documents(corpus, tokenizer, [100, 500, 1500])
    rows = [samples.masked(row, tokenizer, 2048) for row in documents]
    model, total = transformers.AutoModelForMaskedLM.from_pretrained(MODERNBERT), 0.0
    for row in rows:
        with torch.no_grad():
            logits = model(torch.tensor([row["input_ids"]])).logits[0, row["masked_lm_positions"]]
        hidden = torch.tensor(row["masked_lm_ids"])
        total += torch.nn.functional.cross_entropy(logits, hidden, reduction="sum").item()
    theirs = total / sum(len(row["masked_lm_ids"]) for row in rows)
    data = {name: [row[name] for row in rows] for name in rows[0]}
    ours = tpukit.evaluate(model=MODERNBERT, task="mlm", data=data, **EXACT)["loss"]
    print(ours, theirs)
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_named_entities(shared_data):
    name, path = "dslim/bert-base-NER", shared_data / "wnut17/emerging.dev.conll"
    answers = sorted(
        tpukit.predict(model=name, input_files=path, **EXACT), key=lambda x: len(x["words"])
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    same = []
    for start in range(0, len(answers), 16):
        batch = answers[start : start + 16]
        words = [answer["words"] for answer in batch]
        inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        with torch.no_grad():
            tags = model(**inputs).logits.argmax(-1)
        for row, answer in enumerate(batch):
            spans = [inputs.word_to_tokens(row, word) for word in range(len(answer["words"]))]
            if all(spans):  # PyTorch's recipe has no tag for a word that the tokenizer deletes
                theirs = [model.config.id2label[int(tags[row, span.start])] for span in spans]
                same += map(str.__eq__, theirs, answer["prediction"])
    print(sum(same), "of", len(same))
    assert len(same) > 15_000
    assert all(same)


def squad_words(answer):
    kept = "".join(letter for letter in answer.lower() if letter not in string.punctuation)
    return [word for word in kept.split() if word not in ("a", "an", "the")]


def test_question_answering(shared_data):
    name, path = (
        "distilbert/distilbert-base-cased-distilled-squad",
        shared_data / "xquad/xquad.en.json",
    )
    ours = tpukit.evaluate(
        model=name, test_files=path, max_seq_length=384, doc_stride=128, device="cpu"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = load_pytorch(name, "qa")
    windows = {"truncation": "only_second", "max_length": 384, "stride": 128, "padding": True}
    windows.update(return_overflowing_tokens=True, return_offsets_mapping=True, return_tensors="pt")
    exact, f1 = [], []
    articles = json.loads(path.read_text(encoding="utf-8"))["data"]
    for paragraph in (each for article in articles for each in article["paragraphs"]):
        for question in paragraph["qas"]:
            inputs = tokenizer(question["question"].lstrip(), paragraph["context"], **windows)
            with torch.no_grad():
                output = model(inputs["input_ids"], inputs["attention_mask"])
            spans = []
            for row, offsets in enumerate(inputs["offset_mapping"].tolist()):
                inside = [part == 1 for part in inputs.sequence_ids(row)]
                starts, ends = output.start_logits[row].numpy(), output.end_logits[row].numpy()
                spans += [
                    (starts[i] + ends[j], offsets[i][0], offsets[j][1])
                    for i in np.argsort(-starts)[:20]
                    for j in np.argsort(-ends)[:20]
                    if inside[i] and inside[j] and 0 <= j - i < 30
                ]
            _, start, end = max(spans)
            guess, truth = paragraph["context"][start:end], question["answers"][0]["text"]
            guess, truth = squad_words(guess), squad_words(truth)
            shared = sum(min(guess.count(word), truth.count(word)) for word in set(guess))
            exact.append(guess == truth)
            f1.append(
                shared and statistics.harmonic_mean([shared / len(guess), shared / len(truth)])
            )
    print(ours, np.mean(exact), np.mean(f1))
    assert ours["examples"] == 1190
    assert (ours["exact_match"], ours["f1"]) == pytest.approx(
        (np.mean(exact), np.mean(f1)), abs=0.002
    )

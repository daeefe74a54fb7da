"""Embedding, mining and reranking through the public calls."""

import json
import random

import numpy as np
import pytest
from scipy import stats

import tpukit
from tests import runs, samples, tiny
from tests.jobs.test_resume import assert_same_run, undisturbed, wait_for_a_step
from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.errors import UsageError
from tpukit.jobs.job import Job

CPU = {"device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def encode(model):
    from sentence_transformers import SentenceTransformer

    return lambda texts: SentenceTransformer(model).encode(texts, normalize_embeddings=True)


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_texts_of_a_class_learn_to_find_each_other(model, tmp_path):
    labels = random.Random(0).choices(["good", "bad", "?", "."], k=64)
    texts = [f"{x} {y}" for x, y in zip(labels, tiny.sentences(64), strict=True)]
    data = {
        "text": texts,
        "label": list(map("abcd".__getitem__, map(sorted(set(labels)).index, labels))),
    }
    flags = {
        "learning_rate": 1e-2,
        "max_steps": 40,
        "eval_steps": 20,
        "output_dir": tmp_path / "run",
    }
    flags.update(task="embedding", metric_for_best_model="ndcg@10", **CPU)
    results = tpukit.train(model=model, train_data=data, test_data=data, **flags)
    assert (results["examples"], results["ndcg@10"]) == (64, pytest.approx(1, abs=0.02))
    path = tmp_path / "vectors.npy"
    tpukit.predict(model=tmp_path / "run", data=data, output_file=path, truncate_dim=8, **CPU)
    assert np.load(path).shape == (64, 8)


def test_scored_pairs_are_measured_by_their_cosines(model, encode):
    data = {**samples.search(20), "score": [index % 5 for index in range(20)]}
    cosines = (encode(data["query"]) * encode(data["positive"])).sum(axis=1)
    scores = tpukit.evaluate(
        model=model, task="embedding", test_data=data, label_column="score", **CPU
    )
    assert scores["spearman"] == pytest.approx(stats.spearmanr(cosines, data["score"]).statistic)
    lower = np.less.outer(data["score"], data["score"])
    loss = np.log1p(np.exp(20 * np.subtract.outer(cosines, cosines))[lower].sum())
    assert scores["loss"] == pytest.approx(loss, rel=1e-4)


def test_beir_s_queries_search_its_whole_corpus(model, encode, tmp_path):
    queries, documents = samples.search(6)["query"], samples.search(30)["positive"]
    write_lines(
        tmp_path / "queries.jsonl", ({"_id": f"q{n}", "text": x} for n, x in enumerate(queries))
    )
    corpus = ({"_id": n, "title": x[:2], "text": x[3:]} for n, x in enumerate(documents))
    write_lines(tmp_path / "corpus.jsonl", corpus)
    qrels = write_lines(tmp_path / "qrels/test.tsv", ())
    qrels.write_text("query-id\tcorpus-id\tscore\n" + "".join(f"q{n}\t{n}\t1\n" for n in range(6)))
    found = tpukit.evaluate(model=model, task="embedding", test_files=qrels, **CPU)

    scores = encode(queries) @ encode(documents).T
    ranks = (scores >= scores.diagonal()[:, None]).sum(axis=1)
    assert ranks.max() > 6
    assert found["examples"] == 6
    assert found["ndcg@10"] == pytest.approx(np.mean((ranks <= 10) / np.log2(ranks + 1)))


def beir(folder, queries, documents, qrels):
    for name, texts in (("queries", queries), ("corpus", documents)):
        write_lines(folder / f"{name}.jsonl", ({"_id": k, "text": x} for k, x in texts.items()))
    path = write_lines(folder / "qrels/test.tsv", ())
    path.write_text("".join(f"{query}\t{document}\t{x}\n" for query, document, x in qrels))
    return path


def scores_by(model, outputs, files, **flags):
    """With the model's output for a text looked up by its last word."""
    job = Job(Config.from_options(model=model, test_files=files, **flags))
    records = job.records(job.find("test_files"), Request(False, labelled=True))
    lasts = ([x["input_ids"][end - 2] for end in np.cumsum(x["lengths"])] for x in records)
    found = (np.array([outputs[tiny.VOCABULARY[id_]] for id_ in x], np.float32) for x in lasts)
    return job.task.metrics(zip(records, found, strict=True), records.manifest)


def test_beir_s_texts_are_known_by_their_ids(model, tmp_path):
    """Both queries have one text, and so do two documents. One document is the first query."""
    documents = {"q": "good w0", "a": "w1", "A": "w1", "b": "w2"}
    qrels = beir(tmp_path, {"q": "w0", "r": "w0"}, documents, [("q", "a", 1), ("r", "b", 1)])
    vectors = {"w0": [1, 0], "w1": [2, 1], "w2": [1, 1]}
    found = scores_by(model, vectors, qrels, task="embedding")
    assert (found["examples"], found["mrr@10"]) == (2, (1 / 2 + 1 / 4) / 2)

    texts = write_lines(tmp_path / "no ids.jsonl", ({"text": x} for x in documents.values()))
    found = scores_by(model, vectors, qrels, task="embedding", corpus_files=texts)
    assert (found["examples"], found["mrr@10"]) == (1, 1 / 2)

    judged = [("q", "a", 1), ("q", "A", 0), ("s", "a", 1), ("r", "b", 1), ("r", "a", 0)]
    qrels = beir(tmp_path, {"q": "w0", "r": "w0", "s": "w3"}, documents, judged)
    found = scores_by(model, {"w1": [1], "w2": [2]}, qrels, task="reranking", loss="listwise")
    assert found["mrr@10"] == (1 / 2 + 1 + 1) / 3


@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_labels_that_fall_as_texts_grow_alike_are_asked_about(model, tmp_path, task):
    """As in RTE, whose 0 is entailment. Documents may well be mined for the words they share."""
    texts, others = tiny.sentences(40), tiny.sentences(40, seed=1)
    first, second = texts * 2, [*texts, *others]
    falling = [0] * 40 + [1] * 40

    def prepare(names, labels, **flags):
        data = dict(zip((*names.split(), "label"), (first, second, labels), strict=True))
        flags.update(model=model, task=task, output_dir=tmp_path, overwrite_output_dir=True)
        return tpukit.prepare(data=data, **flags)["examples"]

    with pytest.raises(UsageError, match=r"add --label_column=label\. In QNLI, RTE and SNLI a 0"):
        prepare("sentence1 sentence2", falling)
    assert prepare("sentence1 sentence2", falling, label_column="label") == 80
    assert prepare("sentence1 sentence2", falling[::-1]) == prepare("query passage", falling) == 80


def test_mining_takes_the_best_below_the_margin(model, encode, tmp_path):
    pairs, documents = samples.search(5), samples.search(30)["positive"]
    flags = {"corpus_files": write_lines(tmp_path / "more.jsonl", ({"text": x} for x in documents))}
    flags.update(model=model, num_negatives=2, margin=0.01, output_file=tmp_path / "out.csv", **CPU)
    found = tpukit.mine(data=pairs, **flags)
    for index, scores in enumerate(encode(pairs["query"]) @ encode(documents).T):
        below = [documents[x] for x in np.argsort(-scores) if scores[x] < 0.99 * scores[index]]
        expected = [pairs["query"][index], documents[index], *[*below, None, None][:2]]
        assert list(found[index].values()) == expected
    flags = {"model": model, "task": "reranking", "output_dir": tmp_path / "records"}
    texts = sum(x is not None for row in found for x in row.values())
    assert tpukit.prepare(input_files=tmp_path / "out.csv", **flags)["examples"] == texts - 5 > 5


@pytest.mark.parametrize("loss", ["binary", pytest.param("listwise", marks=pytest.mark.slow)])
def test_a_reranker_learns_and_its_export_is_a_cross_encoder(model, tmp_path, loss):
    from sentence_transformers import CrossEncoder

    data, folder = samples.search(16, negatives=2), tmp_path / "run"
    flags = {"task": "reranking", "loss": loss, "learning_rate": 1e-2, "max_steps": 60, **CPU}
    results = tpukit.train(model=model, train_data=data, test_data=data, output_dir=folder, **flags)
    assert results["mrr@10"] == 1
    expected = CrossEncoder(str(folder)).predict(
        list(zip(data["query"], data["positive"], strict=True))
    )
    found = [x["prediction"] for x in tpukit.predict(model=folder, data=data, **CPU)]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_published_cross_encoder_is_scored_by_its_own_loss(tiny_model):
    from sentence_transformers import CrossEncoder

    marked = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    model = tiny_model(
        "bert", "ForSequenceClassification", num_labels=1, num_hidden_layers=1, **marked
    )
    data = {
        "text_a": ["w1", "w2"] * 2,
        "text_b": ["w3", "w3", "w4 w5", "w4 w5"],
        "label": [1, 1, 0, 0],
    }
    logits = CrossEncoder(model).predict(list(zip(data["text_a"], data["text_b"], strict=True)))
    scores = tpukit.evaluate(model=model, test_data=data, **CPU)
    assert scores["loss"] == pytest.approx(np.logaddexp(0, logits * [-1, -1, 1, 1]).mean(), 1e-5)
    assert scores["recall@1"] == np.mean(logits[:2] > logits[2:])


PAIRS = dict(zip(("query", "document"), samples.search(4).values(), strict=True))


def test_a_reranker_earns_no_ranking_scores_where_any_order_is_right(model):
    task = Job(Config.from_options(model=model, task="reranking")).task

    def scores(*labels):
        records = ({"labels": [x], "keys": [n], "group": [0]} for n, x in enumerate(labels))
        return task.metrics(((x, np.full((1, 1), -x["keys"][0])) for x in records), None)

    assert scores(1, 1) == {"examples": 2}
    assert scores(0.01, 0.97)["mrr@10"] == 0.5


@pytest.mark.parametrize(
    ("flags", "data", "expected"),
    [
        ({"query_prompt": "q: "}, {"text": ["a"]}, ["q: a"]),
        ({"query_prompt": "q: ", "document_prompt": "d: "}, {"passage": ["a"]}, ["d: a"]),
        ({"prompt": "x: "}, {"query": ["a"], "passage": ["b"]}, ["x: a", "x: b"]),
    ],
)
def test_a_prompt_that_is_given_is_used(model, flags, data, expected):
    job = Job(Config.from_options(model=model, task="embedding", **flags), True, len(data) == 1)
    (example,) = job.task.examples(job.find("input_files", data).source.chunks())
    assert [text.parts[0] for text in example.texts] == expected


@pytest.mark.parametrize(
    ("flags", "data", "message"),
    [
        ({"loss": "listwise"}, PAIRS, "not a loss of --task=embedding"),
        ({"loss": "cosent"}, PAIRS, "needs pairs with a score"),
        ({"loss": "contrastive"}, {**PAIRS, "label": [0, 1, 1, 0]}, "takes every pair to match"),
        ({}, {**PAIRS, "label": [1] * 4}, "Every pair has the score 1"),
        ({"batch_size": 1}, PAIRS, "needs more than one example"),
        ({"matryoshka_dims": "64,8"}, PAIRS, "the vectors only 32"),
        ({"test_data": PAIRS, "metric_for_best_model": "spearman"}, PAIRS, "and not spearman"),
        ({}, {"text": PAIRS["query"], "label": list("abcd")}, "each has its own"),
        ({}, {"text": PAIRS["query"], "label": ["a", "a", "b", ""]}, "row 4: the label is missing"),
        ({"task": "reranking"}, PAIRS, "`tpukit mine` can find"),
        ({"task": "reranking"}, {**PAIRS, "label": [0, 1, 2, 0]}, "row 3: the label 2 is not"),
        ({"task": "reranking", "prompt": "w1"}, PAIRS, "--prompt is for embedding"),
        (
            {"task": "reranking", "loss": "listwise"},
            {**PAIRS, "query": ["w1", "w2"] * 2, "label": [0, 0, 1, 1]},
            "row 3: .* rows must follow each other",
        ),
    ],
)
def test_what_would_train_wrongly_is_refused(model, tmp_path, flags, data, message):
    flags = {"task": "embedding", "output_dir": tmp_path / "run", **CPU, **flags}
    with pytest.raises(UsageError, match=message):
        tpukit.train(model=model, train_data=data, **flags)


@pytest.mark.both_engines
@pytest.mark.optimised
@pytest.mark.slow
def test_a_killed_run_resumes_bit_identically(tiny_model, tmp_path):
    job = {"model": tiny_model(dropout=0.1, num_hidden_layers=1), "task": "embedding", **CPU}
    job.update(train_files=tiny.write_tsv(tmp_path / "pairs.tsv", samples.search(37, 1)))
    job.update(batch_size=8, micro_batch_size=2, max_steps=200, save_steps=7, logging_steps=5)
    job.update(output_dir=str(tmp_path / "run"), learning_rate=1e-3)
    with runs.start(job) as process:
        for _ in range(5):
            wait_for_a_step(process)
        process.kill()
    assert runs.checkpoints(job["output_dir"])[-1] < 200
    tpukit.train(**job)
    assert_same_run(job["output_dir"], undisturbed(job, tmp_path))

"""Search in blocks and its measures, against trec_eval."""

import tracemalloc

import numpy as np
import pytest
import pytrec_eval

from tpukit.tasks import retrieval

THEIRS = ("ndcg_cut_10", "recip_rank", "recall_1", "recall_10", "recall_100")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(retrieval, "_QUERIES", 7)
    monkeypatch.setattr(retrieval, "_DOCUMENTS", 32)


def trec_eval(gains, scores):
    """Both map each query to a number for each document."""
    judged, run = (
        {str(q): {str(d): x for d, x in own.items()} for q, own in each.items()}
        for each in (gains, scores)
    )
    found = pytrec_eval.RelevanceEvaluator(judged, THEIRS).evaluate(run).values()
    for each in found:
        each["recip_rank"] *= each["recip_rank"] >= 0.1
    return {
        ours: pytest.approx(np.mean([each[theirs] for each in found]))
        for ours, theirs in zip(retrieval.METRICS, THEIRS, strict=True)
    }


def test_graded_pairs_in_a_corpus(small_blocks):
    draw = np.random.default_rng(0)
    documents = draw.standard_normal((300, 8), np.float32)
    gains = {
        q: {int(d): int(draw.integers(1, 4)) for d in draw.choice(90, q % 13 + 1)}
        for q in range(40)
    }
    queries = np.array(
        [documents[min(own)] + draw.standard_normal(8, np.float32) for own in gains.values()]
    )
    examples = [
        *(
            ([-1 - q, d], [0, x], [queries[q], documents[d]])
            for q in gains
            for d, x in gains[q].items()
        ),
        *(([d], [0], [vector]) for d, vector in enumerate(documents)),
    ]
    scores = queries @ documents.T
    found = retrieval.of_pairs(iter(examples)).scores(scale=2)
    odds = np.exp(2 * scores.astype(float))
    loss = np.mean([-np.log(odds[q, list(own)].sum() / odds[q].sum()) for q, own in gains.items()])
    expected = trec_eval(gains, {q: dict(enumerate(own.tolist())) for q, own in enumerate(scores)})
    assert found == {"loss": pytest.approx(loss, rel=1e-5), **expected}
    assert 0.1 < found["ndcg@10"] < 0.9


def test_a_text_searches_the_others_of_any_class_and_one_alone_in_its_own_is_no_query(small_blocks):
    draw = np.random.default_rng(1)
    classes = [*draw.integers(0, 9, 150), 20, 21, 21]
    vectors = (np.eye(22)[classes] + draw.standard_normal((153, 22)) / 2).astype(np.float32)
    found = retrieval.of_classes(zip(classes, vectors, strict=True)).scores(scale=1)
    others = {q: [d for d in range(153) if d != q] for q in range(153) if classes[q] != 20}
    gains = {q: {d: 1 for d in own if classes[d] == classes[q]} for q, own in others.items()}
    scores = {q: {d: float(vectors[q] @ vectors[d]) for d in own} for q, own in others.items()}
    del found["loss"]
    assert found == trec_eval(gains, scores)


def test_equal_scores_earn_nothing():
    examples = (([-1 - n, n], [0, 1], np.ones((2, 4), np.float32)) for n in range(30))
    found = retrieval.of_pairs(examples).scores(scale=20)
    assert (found["ndcg@10"], found["recall@100"]) == (0, 1)


def test_negatives_are_the_best_below_the_margin_and_never_relevant(small_blocks):
    def at(cosine):
        return np.array([cosine, (1 - cosine**2) ** 0.5], np.float32)

    pairs = [([100, 1], [0, 1], [at(1), at(0.9)]), ([100, 2], [0, 1], [at(1), at(0.8)])]
    corpus = [
        ([key], [0], [at(x)]) for key, x in {3: 0.85, 4: 0.77, 5: 0.2, 6: 0.7, 100: 0}.items()
    ]
    assert retrieval.of_pairs(iter(pairs + corpus)).hardest(4, margin=0.05) == [[6, 5]]
    assert retrieval.of_pairs(iter(pairs + corpus)).hardest(2, margin=0) == [[4, 6]]


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    def peak(documents):
        vector = np.ones((1, 16), np.float32)
        pairs = (([-1 - n, n], [0, 1], np.ones((2, 16), np.float32)) for n in range(100))
        examples = (
            x for each in (pairs, (([n], [0], vector) for n in range(documents))) for x in each
        )
        tracemalloc.start()
        retrieval.of_pairs(examples).scores(scale=1)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    monkeypatch.setattr(retrieval, "_DOCUMENTS", 500)
    peak(0)  # for what it imports
    assert peak(10_000) < 1.2 * peak(2_000)

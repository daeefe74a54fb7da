"""Embedding models and a reranker from the Hub, against sentence-transformers."""

import numpy as np
import pytest

import tpukit

pytestmark = pytest.mark.slow
EXACT = {"precision": "float32", "device": "cpu"}
TEXTS = ["How do I reset my PIN?", "  Crème brûlée, 東京 😀 ", "", "The bus leaves at noon. " * 100]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_vectors_after_loading_and_after_exporting(tmp_path, name):
    from sentence_transformers import SentenceTransformer

    def ours(model):
        return [x["prediction"] for x in tpukit.predict(model=model, data={"text": TEXTS}, **EXACT)]

    expected, folder = SentenceTransformer(name).encode(TEXTS), str(tmp_path / "run")
    pairs = {"query": ["a", "b"], "positive": ["c", "d"]}
    flags = {"task": "embedding", "max_steps": 1, "learning_rate": 0, **EXACT}
    tpukit.train(model=name, train_data=pairs, output_dir=folder, **flags)
    for found in (ours(name), SentenceTransformer(folder).encode(TEXTS), ours(folder)):
        print("largest error", np.abs(found - expected).max())
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_ms_marco_cross_encoder():
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    queries = ["who sings"] * 2 + ["when does the bus leave"] * 2
    song, bus = "Mara sings in the choir", "the bus leaves at noon"
    data = {"text_a": queries, "text_b": [song, bus, bus, song], "label": [1, 0, 1, 0]}
    scores = tpukit.evaluate(model=name, test_data=data, **EXACT)
    assert (scores["loss"], scores["mrr@10"]) == (pytest.approx(0.2414, abs=1e-4), 1)

    data["text_b"][1] = TEXTS[-1]
    expected = CrossEncoder(name).predict(list(zip(queries, data["text_b"], strict=True)))
    found = [answer["prediction"] for answer in tpukit.predict(model=name, data=data, **EXACT)]
    np.testing.assert_allclose(found, expected, atol=1e-4)

"""One graph takes every length, in the families whose attention depends on the length."""

import numpy as np
import pytest
import torch
import transformers
from scipy.special import softmax

import tpukit
from tests import tiny
from tests.pytorch import load_pytorch
from tests.serving.test_export import run

SHAPES = {  # ModernBERT's second layer has a window, and with this limit `load` attends in blocks
    "modernbert": {"num_hidden_layers": 2, "max_position_embeddings": 2048},
    "deberta-v2": {"num_hidden_layers": 2},
    "electra": {},
}
WORDS = {"modernbert": (0, 2, 30, 254, 300, 1200), "deberta-v2": (0, 2, 30, 60), "electra": (0, 60)}


def batches(source, family, task):
    """Each text alone and then all together, as texts, as inputs, and as PyTorch's logits."""
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(source),
        load_pytorch(source, task),
    )
    texts = [" ".join(np.random.default_rng(n).choice(tiny.WORDS, n)) for n in WORDS[family]]
    for batch in (*([text] for text in texts), texts):
        inputs = dict(tokenizer(batch, padding=True, return_tensors="np"))
        with torch.no_grad():
            logits = model(**{name: torch.tensor(x) for name, x in inputs.items()}).logits
        yield batch, inputs, logits.numpy()


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        pytest.param(*case, marks=[] if case == ("onnx", "modernbert") else pytest.mark.slow)
        for case in ((kind, family) for kind in ("onnx", "saved_model") for family in SHAPES)
    ],
)
def test_an_export_gives_pytorchs_logits(trained, tmp_path, kind, family):
    source = trained("tagging", family, **SHAPES[family])
    path = tpukit.export(source, format=kind, output_dir=tmp_path)["path"]
    for _, inputs, expected in batches(source, family, "tagging"):
        real = inputs["attention_mask"] > 0
        found = np.asarray(run(path, inputs)["logits"])
        np.testing.assert_allclose(found[real], expected[real], atol=1e-4)


@pytest.mark.slow
@pytest.mark.both_engines
@pytest.mark.parametrize("family", SHAPES)
def test_a_loaded_model_gives_pytorchs_probabilities(trained, family):
    source = trained("classification", family, **SHAPES[family])
    model = tpukit.load(source, device="cpu", precision="float32")
    for texts, _, expected in batches(source, family, "classification"):
        found = [list(answer["probabilities"].values()) for answer in model(texts)]
        np.testing.assert_allclose(found, softmax(expected, -1), atol=1e-4)

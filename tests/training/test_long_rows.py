"""A few long texts among short ones, in rows of their own, against the plain step and PyTorch."""

import numpy as np
import pytest
from keras import ops

import tpukit
from tests import samples
from tests.pytorch import text_logits
from tests.training.rig import Rig, relative_error
from tpukit.models import attention
from tpukit.models.attention import blocks
from tpukit.models.heads import token

pytestmark = pytest.mark.both_engines
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tiny_model):
    settings = {"max_position_embeddings": 2048, "num_hidden_layers": 2, "num_labels": 3}
    return tiny_model("modernbert", "ForSequenceClassification", **settings)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("classification", {}),
        pytest.param("classification", {"device": "cpu:2"}, marks=SLOW),
        pytest.param("mlm", {"kind": "gpu", "recompute": "full"}, marks=SLOW),
        pytest.param("mlm", {"recompute": "attention"}, marks=SLOW),
        pytest.param("embedding", {"device": "cpu:2"}, marks=SLOW),
        pytest.param("classification", {"kind": "gpu", "lora_rank": 2}, marks=SLOW),
    ],
)
def test_the_gradient_is_that_of_whole_padded_rows(model, monkeypatch, task, flags):
    data = samples.with_long_texts(samples.data(task, 6), 1100, 300)
    maths = {**samples.flags(task), "model": model, "lora_rank": flags.get("lora_rank", 0)}
    rig = Rig(data, **{**maths, **flags})
    assert rig.layout.row_length <= 512 < attention.LONGEST_WHOLE < rig.layout.long.row_length
    assert rig.layout.long.row_length > 2 * blocks.SIZE
    loss, gradients = rig.gradients()

    monkeypatch.setattr(attention, "LONGEST_WHOLE", 2048)
    monkeypatch.setattr(attention.band, "pays", lambda *_: False)
    expected = Rig(data, **maths, packing=False, micro_batch_size=2).gradients()
    assert loss == pytest.approx(expected[0], rel=1e-5)
    assert relative_error(gradients, expected[1]) < 2e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cpu:2", marks=SLOW)])
@pytest.mark.slow_on_jax
def test_answers_come_in_order_from_both_lengths_of_row(model, monkeypatch, device):
    monkeypatch.setattr("tpukit.planner.search._INFERENCE_WINDOW", 5)
    texts = samples.with_long_texts(samples.data("regression"), 1100, 4, 900)["text"]
    texts = np.roll(texts, 6).tolist()  # the first and the last window have no long text
    answers = tpukit.predict(model=model, data={"text": texts}, device=device, precision="float32")
    expected = np.concatenate([text_logits(model, [text]) for text in texts])
    found = np.log([[*each["probabilities"].values()] for each in answers])
    np.testing.assert_allclose(found - found[:, :1], expected - expected[:, :1], atol=1e-4)


def test_both_ways_give_an_answer_the_same_rivals():
    rows = {
        "slot_examples": [[1, 1, 1, 2, 2, 0], [3] * 6],
        "position_ids": [[0, 1, 2, 0, 1, 0], range(6)],
    }
    rows = {name: ops.array(np.array(x, np.int32)) for name, x in rows.items()}
    logits = ops.array(np.random.default_rng(0).normal(0, 50, (2, 6, 2)), "float32")
    np.testing.assert_allclose(
        token._by_segments(logits, rows), token._by_pairs(logits, rows), rtol=1e-6
    )

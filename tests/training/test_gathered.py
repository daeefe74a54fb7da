"""Losses over the whole batch, however it is split, against sentence-transformers and PyTorch."""

import functools
import types

import keras
import numpy as np
import pytest

from tests import samples
from tests.training.rig import Rig, relative_error
from tpukit.hub import weights
from tpukit.models.heads import batch_losses

pytestmark = pytest.mark.both_engines
ON_JAX, SLOW = keras.backend.backend() == "jax", pytest.mark.slow
PLAIN = {"packing": False, "micro_batch_size": 64, "recompute": "none"}
SPILLING = {"micro_batch_size": 4, "full_passes": 1, "spill_rows": 2}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(num_hidden_layers=1)


def ours(model, data, task="embedding", **flags):
    """The loss, and the gradient by PyTorch's names."""
    rig = Rig(data, model=model, task=task, **{"batch_size": 64, **flags})
    loss, found = rig.gradients()
    named = {
        k: types.SimpleNamespace(numpy=functools.partial(np.array, x)) for k, x in found.items()
    }
    return loss, weights.to_theirs(named, rig.task.spec.family)


def backwards(loss, network, prefix=""):
    loss.backward()
    found = ((name, x.grad) for name, x in network.named_parameters())
    return loss.item(), {prefix + name: x.numpy() for name, x in found if x is not None}


def theirs(model, columns, make_loss, labels=None):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model, device="cpu").eval()
    loss = make_loss(encoder)([encoder.preprocess(texts) for texts in columns], labels)
    return backwards(loss, encoder[0].auto_model, "bert.")


def assert_equal(found, expected, tolerance=2e-5):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert relative_error(found[1], expected[1]) < tolerance


@pytest.fixture(scope="module")
def losses():
    from sentence_transformers.sentence_transformer import losses

    return losses


@pytest.mark.parametrize(
    "mechanics",
    [
        pytest.param(PLAIN, marks=SLOW),
        pytest.param({"device": "cpu:8", "micro_batch_size": 1}, marks=[] if ON_JAX else SLOW),
        {"device": "cpu:2", "kind": "gpu", "micro_batch_size": 3, "shard_optimizer": ON_JAX},
        pytest.param({"layout": SPILLING}, marks=pytest.mark.slow_on_jax),
        pytest.param({"device": "cpu:2", "layout": SPILLING}, marks=SLOW),
        pytest.param({"kind": "gpu", "recompute": "full"}, marks=SLOW),
    ],
    ids=["plain", "8 replicas", "2 GPUs", "held and spilled", "2 held and spilled", "1 GPU"],
)
def test_mechanics_do_not_change_the_contrastive_gradient(model, losses, mechanics):
    data = samples.search(negatives=2)
    expected = theirs(model, data.values(), losses.MultipleNegativesRankingLoss)
    assert_equal(ours(model, data, **mechanics), expected)


@pytest.mark.slow_on_jax
def test_the_symmetric_loss_over_several_widths_and_blocks(model, losses, monkeypatch):
    def make_loss(encoder):
        both = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
        inner = losses.MultipleNegativesRankingLoss(encoder, **both)
        return losses.MatryoshkaLoss(encoder, inner, [32, 8])

    monkeypatch.setattr(batch_losses, "_BLOCK", 5)
    data = samples.search(negatives=1)
    found = ours(model, data, loss="symmetric", matryoshka_dims="32,8")
    assert_equal(found, theirs(model, data.values(), make_loss))


@pytest.mark.slow_on_jax
def test_scored_pairs_take_cosent(model, losses):
    import torch

    data, scores = samples.search(), [index * 7 % 5 / 2 for index in range(13)]
    expected = theirs(model, data.values(), losses.CoSENTLoss, torch.tensor(scores))
    assert_equal(ours(model, {**data, "score": scores}, label_column="score"), expected)


def by_hand(rivals):
    """A loss in which the nth query has only the documents at `rivals[n]` as its negatives."""
    import torch

    def loss(encoder, columns, _):
        queries, *rest = (encoder(each)["sentence_embedding"] for each in columns)
        scores = 20 * torch.cosine_similarity(queries[:, None], torch.cat(rest)[None], dim=-1)
        each = [-scores[n, [n, *others]].log_softmax(0)[0] for n, others in enumerate(rivals)]
        return torch.stack(each).mean()

    return lambda encoder: functools.partial(loss, encoder)


@pytest.mark.slow_on_jax
def test_what_matches_a_query_is_never_its_negative(model):
    """Rows 0 and 1 share a query, and 1 and 2 a positive. Rows have 2, 0, 1 and 0 negatives."""
    queries, positives = ["w1", "W1 ", "w2", "w3"], ["w4 w5", "w6", "w6", "w7 w8"]
    data = {"query": queries, "positive": positives, "negatives": [["w6", "w9"], [], ["w3"], None]}
    rivals = [[3, 5, 6], [3, 5, 6], [0, 3, 5, 6], [0, 1, 2, 4, 5]]
    expected = theirs(model, [queries, positives, ["w6", "w9", "w3"]], by_hand(rivals))
    assert_equal(ours(model, data), expected)


@pytest.mark.slow_on_jax
def test_a_text_is_paired_within_its_class_which_gives_no_negatives(model):
    texts = ["w1", "w2 w3", "w4", "w5 w6", "w7"]
    partners = [texts[index] for index in (2, 0, 1, 4, 3)]
    expected = theirs(model, [texts, partners], by_hand([[3, 4]] * 3 + [[0, 1, 2]] * 2))
    assert_equal(ours(model, {"text": texts, "label": list("aaabb")}), expected)


@pytest.mark.slow_on_jax
def test_a_replayed_pass_draws_the_same_dropout(tiny_model, losses):
    model, data = tiny_model(dropout=0.3, num_hidden_layers=1), samples.search()
    held, replayed = (ours(model, data, layout={"may_hold": x}) for x in (True, False))
    assert_equal(replayed, held)
    without = theirs(model, data.values(), losses.MultipleNegativesRankingLoss)
    assert relative_error(held[1], without[1]) > 0.3


@pytest.mark.slow_on_jax
@pytest.mark.parametrize("loss", ["binary", "listwise"])
def test_a_reranker_s_losses(tiny_model, loss):
    import torch
    import transformers

    model = tiny_model("bert", "ForSequenceClassification", num_labels=1, num_hidden_layers=1)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model).eval()
    tokenizer, data = transformers.AutoTokenizer.from_pretrained(model), samples.search(5, 2)
    data["negative_2"][1] = None
    lists = [
        network(
            **tokenizer([[query, x] for x in documents if x], padding=True, return_tensors="pt")
        )
        for query, *documents in zip(*data.values(), strict=True)
    ]
    if loss == "listwise":
        each = torch.stack([-x.logits[:, 0].log_softmax(0)[0] for x in lists])
    else:
        signed = torch.cat([torch.cat([-x.logits[:1], x.logits[1:]]) for x in lists])
        each = torch.nn.functional.softplus(signed)
    found = ours(model, data, "reranking", loss=loss, micro_batch_size=2)
    assert_equal(found, backwards(each.mean(), network))

"""Documents that are read in windows, against the plain computation in PyTorch."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import tpukit
from tests import samples, tiny
from tests.training.rig import Rig
from tests.training.test_gathered import SPILLING, assert_equal, backwards, ours
from tpukit.errors import UsageError

pytestmark = [pytest.mark.both_engines, pytest.mark.slow_on_jax]
SLOW = pytest.mark.slow
WINDOWS = {"max_seq_length": 16, "doc_stride": 3}
HEADS = {
    "classification": {"num_labels": 3},
    "regression": {"num_labels": 1},
    "multilabel": {"labels": tuple("abc"), "problem_type": "multi_label_classification"},
}


def documents(task):
    data = samples.data(task)
    data["premise" if task == "classification" else "text"] = tiny.sentences(13, longest=60)
    return data


def theirs(folder, task, data, class_weights=None, length=16):
    """The network, each document's logits, and the mean loss."""
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"max_length": length, "stride": 3, "return_overflowing_tokens": True}
    *columns, labels = data.values()
    pooled = []
    for row in zip(*columns, strict=True):
        windows = tokenizer(
            *row, truncation="only_first", padding=True, return_tensors="pt", **options
        )
        del windows["overflow_to_sample_mapping"]
        lengths = windows["attention_mask"].sum(1).float()
        pooled.append(lengths @ network(**windows).logits / lengths.sum())
    logits = torch.stack(pooled)
    if task == "classification":
        weights = class_weights and torch.tensor(class_weights)
        loss = functional.cross_entropy(logits, torch.tensor(labels), weights)
    elif task == "regression":
        loss = functional.mse_loss(logits[:, 0], torch.tensor(labels))
    else:
        marks = torch.tensor([[float(name in own) for name in "abc"] for own in labels])
        loss = functional.binary_cross_entropy_with_logits(logits, marks)
    return network, logits.detach(), loss


@pytest.fixture(scope="module")
def model(tiny_model):
    head = "ForSequenceClassification"
    return lambda task: tiny_model("bert", head, num_hidden_layers=1, **HEADS[task])


@pytest.mark.parametrize(
    ("task", "mechanics"),
    [
        ("classification", {"device": "cpu:2", "micro_batch_size": 3}),
        pytest.param("classification", {"packing": False, "micro_batch_size": 64}, marks=SLOW),
        pytest.param("regression", {"device": "cpu:2", "layout": SPILLING}, marks=SLOW),
        pytest.param("multilabel", {"device": "cpu:2", "kind": "gpu"}, marks=SLOW),
    ],
    ids=["replicas and passes", "plain", "held and spilled", "2 GPUs"],
)
def test_a_document_has_one_loss_on_its_pooled_logits(model, task, mechanics):
    data, flags = documents(task), {**samples.FLAGS.get(task, {}), **WINDOWS, **mechanics}
    network, _, loss = theirs(model(task), task, data, class_weights=[1, 3, 0.5])
    assert_equal(ours(model(task), data, task, **flags), backwards(loss, network))


@SLOW
def test_a_classifier_that_pools_its_tokens_pools_its_windows_too(tiny_model):
    shape = {"num_labels": 1, "classifier_pooling": "mean"}
    model, data = (
        tiny_model("modernbert", "ForSequenceClassification", **shape),
        documents("regression"),
    )
    network, _, loss = theirs(model, "regression", data)
    found = ours(model, data, "regression", micro_batch_size=4, **WINDOWS)
    assert_equal(found, backwards(loss, network))


@SLOW
def test_a_document_s_windows_may_lie_in_rows_of_two_lengths(tiny_model):
    shape = {"num_labels": 3, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    model = tiny_model("bert", "ForSequenceClassification", **shape)
    data, flags = documents("classification"), {"doc_stride": 3, "class_weights": "1,3,0.5"}
    data["premise"][4] = " ".join(tiny.WORDS * 52)
    flags.update(device="cpu:2")
    assert Rig(data, model=model, batch_size=64, **flags).layout.long
    network, _, loss = theirs(model, "classification", data, [1, 3, 0.5], length=2048)
    assert_equal(ours(model, data, "classification", **flags), backwards(loss, network))


@SLOW
def test_a_run_resumes_to_the_same_bits_and_only_with_its_own_stride(tiny_model, tmp_path):
    flags = {"model": tiny_model(dropout=0.1, num_hidden_layers=1), **WINDOWS, "device": "cpu"}
    flags.update(train_data=documents("classification"), batch_size=5, micro_batch_size=3)

    def weights(folder, **own):
        own.update(output_dir=tmp_path / folder, lr_scheduler_type="constant")
        tpukit.train(**{**flags, **own})
        return (tmp_path / folder / "model.safetensors").read_bytes()

    halfway = weights("resumed", max_steps=2)
    with pytest.raises(UsageError, match="--doc_stride was 3, and now is 2"):
        weights("resumed", max_steps=5, doc_stride=2)
    assert weights("resumed", max_steps=5) == weights("whole", max_steps=5) != halfway


@pytest.mark.parametrize(
    "task", ["classification", *(pytest.param(x, marks=SLOW) for x in ("regression", "multilabel"))]
)
def test_a_trained_model_pools_wherever_it_answers(model, tmp_path, task):
    data, folder, cpu = documents(task), tmp_path / "run", {"device": "cpu", "precision": "float32"}
    flags = {"task": task, "batch_size": 5, "max_steps": 4, **WINDOWS, **cpu}
    scores = tpukit.train(
        model=model(task), train_data=data, test_data=data, output_dir=folder, **flags
    )
    _, logits, loss = theirs(folder, task, data)
    assert (scores["examples"], scores["loss"]) == (13, pytest.approx(loss.item(), rel=1e-5))
    if task == "classification":
        assert scores["accuracy"] == np.mean(logits.argmax(1).numpy() == data["label"])

    expected = {"classification": logits.softmax(1), "multilabel": logits.sigmoid()}
    for answers in (
        tpukit.predict(model=folder, data=data, **cpu),
        tpukit.load(folder, **cpu)(data),
    ):
        found = [[*x.get("probabilities", {"": x["prediction"]}).values()] for x in answers]
        np.testing.assert_allclose(found, expected.get(task, logits), atol=1e-5)

"""Every family and head: export, load the export in PyTorch, and compare on one batch."""

import numpy as np
import pytest
import torch

from tests import samples
from tests.pytorch import as_padded, load_pytorch
from tests.training.rig import Rig, relative_error
from tpukit.hub.export import export
from tpukit.hub.weights import to_theirs

pytestmark = pytest.mark.both_engines

# In CI these run on TensorFlow, and the other cases on JAX.
SLOW_ON_JAX = {
    *(("bert", "mlm"), ("roberta", "classification"), ("xlm-roberta", "classification")),
    *(("distilbert", "classification"), ("distilbert", "mlm")),
    *(("roberta", "mlm"), ("mpnet", "classification"), ("camembert", "regression")),
}
CASES = [
    *(
        (family, task)
        for family in ("bert", "roberta", "distilbert")
        for task in ("classification", "mlm")
    ),
    ("xlm-roberta", "classification"),
    ("bert", "regression"),
    ("roberta", "multilabel"),
    ("distilbert", "tagging"),
    ("bert", "qa"),
    ("mpnet", "mlm"),
    ("mpnet", "classification"),
    ("camembert", "regression"),
]


def pytorch_results(model, packed, task):
    """The loss, and the logits at the scored positions."""
    inputs = as_padded(packed, task, model)
    row, slot = np.nonzero(packed["slot_examples"])
    if task == "qa":  # its softmax would take in the padding, so examples go in one at a time
        lengths = inputs["attention_mask"].sum(1)
        outputs = [
            model(
                **{k: x[i : i + 1, :n] if x.ndim == 2 else x[i : i + 1] for k, x in inputs.items()}
            )
            for i, n in enumerate(lengths)
        ]
        logits = torch.cat([torch.stack([o.start_logits[0], o.end_logits[0]], 1) for o in outputs])
        return torch.stack([o.loss for o in outputs]).mean(), logits
    output = model(**inputs)
    if output.logits.ndim == 2:
        return output.loss, output.logits
    return output.loss, output.logits[row, packed["picks"][row, slot]]


def tiny_rig(folder, task, **flags):
    flags = {**samples.flags(task), "class_weights": None, "packing": False, **flags}
    return Rig(samples.data(task), model=folder, batch_size=64, **flags)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        pytest.param(*x, marks=pytest.mark.slow_on_jax)
        if x in SLOW_ON_JAX
        else pytest.param(*x, marks=pytest.mark.slow_on_tensorflow)
        for x in CASES
    ],
)
def test_logits_loss_and_gradients(tiny_model, tmp_path, family, task):
    settings = {
        "classification": {"num_labels": 3},
        "regression": {"num_labels": 1},
        "multilabel": {"labels": ("a", "b", "c"), "problem_type": "multi_label_classification"},
        "tagging": {"labels": ("O", "B-x", "I-x")},
    }
    folder = tiny_model(family, samples.HEADS[task], **settings.get(task, {}))
    rig = tiny_rig(folder, task)
    packed = next(rig.packed())
    loss, gradients = rig.gradients()
    export(str(tmp_path), rig.network, rig.tokenizer, rig.task.head_config(), {})

    logits = rig.logits(packed)
    for source in (folder, tmp_path):
        model = load_pytorch(source, task)
        expected_loss, expected_logits = pytorch_results(model, packed, task)
        np.testing.assert_allclose(logits, expected_logits.detach(), atol=1e-4)
        assert loss == pytest.approx(expected_loss.item(), abs=1e-4)

    expected_loss.backward()
    ours = to_theirs(
        {name: torch.tensor(g) for name, g in gradients.items()}, rig.network.spec.family
    )
    theirs = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    assert relative_error(ours, theirs) < 1e-4


@pytest.mark.slow_on_jax
def test_class_weights_are_those_of_pytorch(tiny_model):
    folder = tiny_model("bert", "ForSequenceClassification", num_labels=3, num_hidden_layers=1)
    rig = tiny_rig(folder, "classification", class_weights="1,3,0.5")
    model = load_pytorch(folder, "classification")
    inputs = as_padded(next(rig.packed()), "classification", model)
    weights = torch.tensor([1, 3, 0.5])
    expected = torch.nn.functional.cross_entropy(model(**inputs).logits, inputs["labels"], weights)
    assert rig.gradients()[0] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.slow_on_jax
def test_lora_trains_only_adapters_and_head_and_is_merged_on_export(tiny_model, tmp_path):
    rig = tiny_rig(tiny_model(), "classification", lora_rank=2, learning_rate=0.02)
    before = rig.weights()
    rig.train(3)
    moved = {name for name, value in rig.weights().items() if (value != before[name]).any()}
    assert moved == {name for name in before if "lora" in name or name.startswith("head/")}
    assert moved == rig.optimizer.weights.keys()
    architecture = rig.task.architecture
    assert sum(before[name].size for name in moved) == architecture.trained_parameters
    assert sum(value.size for value in before.values()) == architecture.parameters

    export(str(tmp_path), rig.network, rig.tokenizer, rig.task.head_config(), {})
    packed = next(rig.packed())
    _, expected = pytorch_results(
        load_pytorch(tmp_path, "classification"), packed, "classification"
    )
    np.testing.assert_allclose(rig.logits(packed), expected.detach(), atol=1e-4)

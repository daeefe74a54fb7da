"""Every family and head: export, load the export in PyTorch, and compare on one batch."""

import itertools

import numpy as np
import pytest
import torch

from tests import samples
from tests.pytorch import as_padded, load_pytorch
from tests.training.rig import Rig, relative_error
from tpukit.hub.export import export
from tpukit.hub.weights import to_theirs
from tpukit.models.families import FAMILIES

pytestmark = pytest.mark.both_engines

# Between them these have every family and every head. The other pairs are slow tests.
ON_TENSORFLOW = [
    *(("modernbert", "classification"), ("roberta", "classification"), ("distilbert", "mlm")),
    *(("xlm-roberta", "multilabel"), ("camembert", "regression")),
]
ON_JAX = [
    *(("bert", "qa"), ("bert", "classification"), ("roberta", "mlm"), ("distilbert", "tagging")),
    *(("mpnet", "tagging"), ("electra", "mlm"), ("deberta-v2", "mlm")),
]
BIASES = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")


def marks(case):
    if case in ON_JAX:
        return [pytest.mark.slow_on_tensorflow]
    return [pytest.mark.slow_on_jax if case in ON_TENSORFLOW else pytest.mark.slow]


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
    if output.logits.ndim <= 2:
        return output.loss, output.logits.reshape(len(row), -1)
    return output.loss, output.logits[row, packed["picks"][row, slot]]


def tiny_rig(folder, task, **flags):
    flags = {**samples.flags(task), "class_weights": None, "packing": False, **flags}
    return Rig(samples.data(task), model=folder, batch_size=64, **flags)


@pytest.mark.parametrize(
    ("family", "task"),
    [pytest.param(*x, marks=marks(x)) for x in itertools.product(FAMILIES, samples.HEADS)],
)
def test_logits_loss_and_gradients(tiny_model, tmp_path, family, task):
    is_berts_block = family not in ("mpnet", "electra", "deberta-v2", "modernbert")
    compare(tiny_model, tmp_path, family, task, packed_too=not is_berts_block)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "config"),
    [
        ("modernbert", "classification", {"classifier_pooling": "cls"}),
        ("modernbert", "mlm", {**dict.fromkeys(BIASES, True), "decoder_bias": False}),
        ("modernbert", "tagging", {"global_attn_every_n_layers": 2, "local_rope_theta": 50.0}),
        ("modernbert", "qa", {"hidden_activation": "silu", "classifier_activation": "relu"}),
        ("deberta-v2", "tagging", {"conv_kernel_size": 3, "conv_act": "gelu"}),  # as v2's have
        ("deberta-v2", "mlm", {"conv_kernel_size": 5, "num_hidden_layers": 1}),
        ("deberta-v2", "qa", {"share_att_key": False, "position_buckets": -1}),
        ("deberta-v2", "regression", {"pos_att_type": "p2c", "norm_rel_ebd": "none"}),
        ("deberta-v2", "mlm", {"relative_attention": False, "position_biased_input": True}),
        ("electra", "classification", {"embedding_size": 32}),
    ],
)
def test_config_options_that_change_the_maths(tiny_model, tmp_path, family, task, config):
    compare(tiny_model, tmp_path, family, task, packed_too=True, **config)


def compare(tiny_model, tmp_path, family, task, packed_too, **config):
    settings = {
        "classification": {"num_labels": 3},
        "regression": {"num_labels": 1},
        "multilabel": {"labels": ("a", "b", "c"), "problem_type": "multi_label_classification"},
        "tagging": {"labels": ("O", "B-x", "I-x")},
    }
    folder = tiny_model(family, samples.HEADS[task], **settings.get(task, {}), **config)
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
    ours = to_theirs({k: torch.tensor(g) for k, g in gradients.items()}, rig.network.spec.family)
    named = {name: model.get_parameter(name) for name in ours}  # a tied one has two names
    assert set(named.values()) == set(model.parameters())
    theirs = {k: np.zeros(x.shape) if x.grad is None else x.grad.numpy() for k, x in named.items()}
    assert relative_error(ours, theirs) < 1e-4
    if packed_too:
        together, found = tiny_rig(folder, task, packing=True, micro_batch_size=3).gradients()
        assert together == pytest.approx(loss, rel=1e-5)
        assert relative_error(found, gradients) < 1e-5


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

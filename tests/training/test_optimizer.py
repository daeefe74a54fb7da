import keras
import numpy as np
import pytest
import torch
import transformers
from keras import ops

from tests import samples
from tests.pytorch import as_padded, load_pytorch
from tests.training.rig import Rig
from tpukit.config import Maths
from tpukit.training import schedule
from tpukit.training.optimizer import AdamW

pytestmark = pytest.mark.both_engines


def test_twenty_updates_follow_pytorch(tiny_model):
    folder = tiny_model("bert", "ForSequenceClassification", num_labels=3, num_hidden_layers=1)
    maths = {"learning_rate": 3e-3, "weight_decay": 0.1, "warmup_steps": 4, "batch_size": 8}
    rig = Rig(samples.data("classification", 30), model=folder, steps=20, packing=False, **maths)

    model = load_pytorch(folder, "classification")
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, 0.1), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    rates = transformers.get_linear_schedule_with_warmup(optimizer, 4, 20)
    losses, norms = [], []
    for packed, _ in zip(rig.packed(), range(20), strict=False):
        loss = model(**as_padded(packed, "classification", model)).loss
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    reports = rig.train(20)
    assert max(norms) > 1 and np.ptp(losses) > 0.1
    np.testing.assert_allclose([r["loss"] / r["weight"] for r in reports], losses, rtol=1e-4)
    np.testing.assert_allclose([r["grad_norm"] for r in reports], norms, rtol=1e-3)


def test_epsilon_is_placed_as_in_pytorch():
    gradients = np.random.default_rng(0).normal(size=(6, 3, 2)).astype(np.float32) * 1e-4
    theirs = torch.ones(3, 2, requires_grad=True)
    reference = torch.optim.AdamW([theirs], lr=0.1, eps=1e-4, weight_decay=0.05)
    ours = keras.Variable(np.ones((3, 2), np.float32))
    maths = Maths(
        learning_rate=0.1, adam_epsilon=1e-4, weight_decay=0.05, lr_scheduler_type="constant"
    )
    optimizer = AdamW({"kernel": ours}, maths, 6)
    for gradient in gradients:
        theirs.grad = torch.tensor(gradient)
        reference.step()
        optimizer.apply([ops.array(gradient)], ops.array(1.0), ops.array(1.0))
    np.testing.assert_allclose(ours.numpy(), theirs.detach(), rtol=1e-5)


def test_decay_spares_biases_and_layer_norm(tiny_model):
    maths = {"learning_rate": 0.1, "weight_decay": 0.1, "lr_scheduler_type": "constant"}
    rig = Rig(samples.data("classification"), model=tiny_model(num_hidden_layers=1), **maths)
    for weight in rig.network.weights:
        weight.assign(np.ones(weight.shape))
    zeros = [ops.zeros(weight.shape) for weight in rig.optimizer.weights.values()]
    rig.optimizer.apply(zeros, ops.array(0.0), ops.array(1.0))
    for name, value in rig.weights().items():
        expected = 0.99 if name.endswith(("kernel", "embeddings")) else 1.0
        np.testing.assert_allclose(value, expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(("gradient", "loss"), [(np.nan, 1.0), (np.inf, 1.0), (1.0, np.nan)])
def test_what_is_not_finite_changes_no_state(gradient, loss):
    weight = keras.Variable(np.ones((2, 2), np.float32))
    optimizer = AdamW({"kernel": weight}, Maths(weight_decay=0.1), 9)
    optimizer.apply([ops.ones((2, 2))], ops.array(1.0), ops.array(1.0))
    state = {"weight": weight, **optimizer.state()}
    del state["iterations"]
    before = {name: value.numpy() for name, value in state.items()}
    report = optimizer.apply([ops.full((2, 2), gradient)], ops.array(loss), ops.array(1.0))
    assert report["diverged"] == 1
    np.testing.assert_equal({name: value.numpy() for name, value in state.items()}, before)


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant"])
def test_schedules_are_those_of_transformers(kind):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    name = "constant_with_warmup" if kind == "constant" else kind
    (theirs,) = transformers.get_scheduler(name, optimizer, 3, 25).lr_lambdas
    warmup = schedule.warmup_steps(Maths(warmup_ratio=0.1), 25)
    ours = schedule.factor(kind, ops.arange(25), float(warmup), 25.0)
    np.testing.assert_allclose(ours, list(map(theirs, range(25))), atol=1e-6)


@pytest.mark.parametrize(
    "replicas", [*(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2)), 4]
)
@pytest.mark.slow_on_jax
def test_loss_and_gradient_do_not_scale_with_replicas(tiny_model, replicas):
    """With the head's kernel at zero the answer is its bias b, so the loss is mean (b - y)^2."""
    data = {"text": ["w1"] * 4, "label": [0.0, -1.0, -2.0, -3.0]}
    flags = {"task": "regression", "packing": False, "device": f"cpu:{replicas}"}
    rig = Rig(data, model=tiny_model(num_hidden_layers=1), **flags)
    assert rig.engine.accelerator.replicas == replicas
    rig.network.head.classifier.kernel.assign(np.zeros((32, 1)))
    rig.network.head.classifier.bias.assign([1.0])
    loss, gradients = rig.gradients()
    assert loss == pytest.approx(7.5)
    assert gradients["head/classifier/bias"] == pytest.approx(5.0)

"""The step against its oracle: the plain padded float32 step, in one pass on one device."""

import functools

import keras
import numpy as np
import pytest

from tests import samples
from tests.training.rig import Rig, relative_error
from tpukit.engines import base

ON_JAX = keras.backend.backend() == "jax"
ORACLE = {"packing": False, "micro_batch_size": 64, "recompute": "none"}

pytestmark = pytest.mark.both_engines
slow, slow_on_jax = pytest.mark.slow, pytest.mark.slow_on_jax
slow_on_tensorflow = pytest.mark.slow_on_tensorflow


@pytest.fixture(scope="module")
def rig(tiny_model):
    """All 13 examples make one update, which 8 replicas do not divide.

    A last layer computes only what the head reads, so a test of the layers needs two.
    """

    def build(task="classification", dropout=0.0, number=13, layers=1, **flags):
        flags = {**samples.flags(task), "batch_size": 64, **flags}
        model = tiny_model(dropout=dropout, num_hidden_layers=layers)
        return Rig(samples.data(task, number), model=model, **flags)

    return build


@pytest.fixture(scope="module")
def oracle(rig):
    @functools.cache
    def computed(task, number, layers, lora_rank):
        return rig(task, number=number, layers=layers, lora_rank=lora_rank, **ORACLE).gradients()

    def oracle(task="classification", number=13, layers=1, lora_rank=0):
        return computed(task, number, layers, lora_rank)

    return oracle


def copies(weight):
    """Each replica's."""
    if ON_JAX:
        return [np.asarray(shard.data) for shard in weight.value.addressable_shards]
    return [copy.numpy() for copy in weight.value.values]


def assert_equal(found, expected, tolerance=1e-5):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert relative_error(found[1], expected[1]) < tolerance


@pytest.mark.parametrize(
    ("device", "kind", "packing", "micro_batch_size", "recompute"),
    [
        pytest.param("cpu", None, True, 64, "none", marks=slow),
        pytest.param("cpu", None, True, 1, "attention", marks=slow_on_jax),
        pytest.param("cpu", None, True, 3, "full", marks=slow_on_jax),
        pytest.param("cpu", None, False, 1, "full", marks=slow),
        pytest.param("cpu", None, False, 5, "none", marks=slow),
        ("cpu", "gpu", True, 2, "attention"),
        pytest.param("cpu", "gpu", False, 4, "full", marks=slow_on_tensorflow),
        pytest.param("cpu:8", None, True, 1, "none", marks=slow),
        pytest.param("cpu:8", None, True, 64, "full", marks=slow),
        pytest.param("cpu:8", None, False, 1, "attention", marks=slow),
        pytest.param("cpu:2", "gpu", True, 2, "none", marks=slow),
    ],
)
@pytest.mark.optimised
def test_mechanics_do_not_change_the_gradient(
    rig, oracle, device, kind, packing, micro_batch_size, recompute
):
    flags = {"packing": packing, "micro_batch_size": micro_batch_size, "recompute": recompute}
    assert_equal(rig(layers=2, device=device, kind=kind, **flags).gradients(), oracle(layers=2))


@pytest.mark.parametrize(
    ("device", "full_passes"),
    [
        pytest.param("cpu", 1, marks=slow_on_jax),
        pytest.param("cpu:2", 2, marks=[slow] * (not ON_JAX)),
    ],
)
def test_rows_that_spill_over_go_in_small_passes(rig, oracle, device, full_passes):
    layout = {"micro_batch_size": 3 - full_passes, "full_passes": full_passes, "spill_rows": 2}
    spilling = rig(device=device, kind="gpu", packing=False, layout=layout)
    assert_equal(spilling.gradients(), oracle())


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=slow_on_jax), "cpu:2"], ids=["one GPU", "two GPUs"]
)
def test_several_updates_to_a_call_equal_single_ones(rig, monkeypatch, device):
    """Five updates are two whole groups and a part of one, and cross the end of an epoch."""
    monkeypatch.setattr(base, "_GROUP", 2)
    maths = {"batch_size": 4, "weight_decay": 0.1, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    single, several = rig(**maths, **ORACLE), rig(**maths, device=device, kind="gpu")
    before, reports, iterator = single.weights(), single.train(6), several.updates()
    report = several.step.run(iterator, 5)
    for name in ("loss", "weight", "examples", "tokens"):
        assert float(report[name]) == pytest.approx(sum(r[name] for r in reports[:5]), rel=1e-5)
    assert float(report["grad_norm"]) == pytest.approx(reports[4]["grad_norm"], rel=1e-4)
    last = several.step.run(iterator, 1)
    assert float(last["loss"]) == pytest.approx(reports[5]["loss"], rel=1e-5)
    moved = [{k: w - before[k] for k, w in each.weights().items()} for each in (several, single)]
    assert relative_error(*moved) < 1e-4

    several.network.head.classifier.bias.assign(np.full(several.task.head.outputs, np.nan))
    assert 1 <= several.step.run(iterator, 5)["diverged"] < 5
    assert int(several.optimizer.state()["applied"].numpy()) == 6


@pytest.mark.parametrize("micro_batch_size", [1, pytest.param(64, marks=slow)])
@pytest.mark.slow
def test_replicas_with_no_example_add_nothing(rig, oracle, micro_batch_size):
    sparse = rig(number=3, device="cpu:4", micro_batch_size=micro_batch_size)
    assert next(sparse.packed(replica=-1))["rows"] == 0
    assert_equal(sparse.gradients(), oracle(number=3))


@pytest.mark.parametrize(
    ("layers", "recompute"), [(1, "none"), pytest.param(2, "full", marks=slow)]
)
@pytest.mark.parametrize(
    "task", [pytest.param(x, marks=[slow_on_tensorflow] * (x != "mlm")) for x in samples.HEADS]
)
def test_every_task_weighs_unequal_passes_by_what_they_score(rig, oracle, task, layers, recompute):
    device = "cpu:8" if ON_JAX or layers > 1 else "cpu:2"  # TensorFlow traces every replica
    split = rig(task, layers=layers, device=device, micro_batch_size=1, recompute=recompute)
    assert_equal(split.gradients(), oracle(task, layers=layers))


@pytest.mark.optimised
def test_adapters_are_recomputed_on_several_replicas(rig, oracle):
    split = rig("tagging", lora_rank=2, device="cpu:2", micro_batch_size=1, recompute="full")
    assert_equal(split.gradients(), oracle("tagging", lora_rank=2))


@pytest.mark.skipif(ON_JAX, reason="JAX has one way to run a kernel")
def test_fused_kernels_equal_plain_ops_with_dropout_on(rig, monkeypatch):
    rig = functools.partial(rig, layers=2)
    plain = rig(dropout=0.3).gradients()
    monkeypatch.setattr("tpukit.engines.tensorflow.builder._NARROWEST_FUSED", 0)
    assert_equal(rig(dropout=0.3).gradients(), plain)
    assert_equal(rig(dropout=0.3, recompute="full").gradients(), plain)
    shape = {"row_length": 32, "slots": 4, "micro_batch_size": 64, "spill_rows": 0}
    compiled = rig(dropout=0.3, kind="gpu", layout=shape).gradients()
    assert_equal(compiled, rig(dropout=0.3, layout=shape).gradients())


@pytest.mark.optimised
@pytest.mark.parametrize("layers", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("kind", [None] if ON_JAX else [None, "gpu"])
@pytest.mark.slow_on_jax
def test_recompute_draws_the_same_dropout(rig, kind, layers):
    layout = {"row_length": 32, "slots": 4, "micro_batch_size": 4, "spill_rows": 0}
    build = functools.partial(rig, dropout=0.5, layers=layers, kind=kind, layout=layout)
    expected = build(recompute="none").gradients()
    assert_equal(build(recompute="attention").gradients(), expected)
    assert_equal(build(recompute="full").gradients(), expected)


@pytest.mark.slow_on_jax
def test_dropout_differs_between_steps_replicas_and_passes(tiny_model):
    """With identical examples and no learning, only the masks can change the mean loss."""

    def losses(number, **flags):
        data = {"text": ["w1 w2 w3"] * number, "label": [0] * number}
        flags.update(seed=1, labels="a,b", learning_rate=0, packing=False, micro_batch_size=1)
        reports = Rig(data, model=tiny_model(dropout=0.5, num_hidden_layers=1), **flags).train(2)
        return [report["loss"] / report["weight"] for report in reports]

    means = [*losses(1), losses(2)[0], losses(2, device="cpu:2")[0]]
    assert np.diff(sorted(means)).min() > 1e-4


@slow_on_jax
def test_updates_do_not_depend_on_the_split(rig):
    """Decay, clipping, warmup and Adam's count advance once for each update."""
    maths = {"batch_size": 8, "weight_decay": 0.1, "max_grad_norm": 0.1, "warmup_steps": 2}
    maths.update(learning_rate=1e-2, adam_epsilon=1e-3)
    whole, split = rig(**maths, **ORACLE), rig(**maths, device="cpu:2", micro_batch_size=1)
    before = whole.weights()
    for one, other in zip(whole.train(5), split.train(5), strict=True):
        for name in ("loss", "weight", "grad_norm", "learning_rate", "examples", "tokens"):
            assert other[name] == pytest.approx(one[name], rel=1e-5)
    moved = [{k: w - before[k] for k, w in each.weights().items()} for each in (split, whole)]
    assert relative_error(*moved) < 1e-4
    assert relative_error(split.weights(), whole.weights()) < 1e-5
    assert int(split.optimizer.state()["applied"].numpy()) == 5
    for weight in split.network.weights:
        np.testing.assert_array_equal(*copies(weight))


@pytest.mark.parametrize(
    ("precision", "kind"), [("bfloat16", None), pytest.param("float16", "gpu", marks=slow_on_jax)]
)
def test_16_bit_keeps_float32_where_it_matters(rig, oracle, precision, kind):
    narrow = rig(layers=2, precision=precision, kind=kind, micro_batch_size=2, recompute="none")
    loss, gradients = narrow.gradients()
    assert {g.dtype for g in gradients.values()} == {np.dtype(np.float32)}
    assert {w.dtype for w in narrow.weights().values()} == {np.dtype(np.float32)}
    assert_equal((loss, gradients), oracle(layers=2), tolerance=0.03)
    assert relative_error(gradients, oracle(layers=2)[1]) > 1e-5


@slow_on_jax
def test_bfloat16_loss_of_1000_equal_logits_is_exact(tiny_model):
    names = [f"c{index}" for index in range(1000)]
    data = {"text": ["w1"], "label": ["c7"]}
    uniform = Rig(data, model=tiny_model(num_hidden_layers=1), labels=names, precision="bfloat16")
    uniform.network.head.classifier.kernel.assign(np.zeros((32, 1000)))
    assert uniform.train(1)[0]["loss"] == pytest.approx(6.90776, abs=1e-5)


def test_an_overflow_in_one_pass_on_one_replica_skips_the_update_everywhere(tiny_model):
    """The rare class has so large a weight that its one example overflows float16."""
    data = {"text": ["w1 w2"] * 8, "label": [0] * 7 + [1]}
    flags = {"device": "cpu:2", "micro_batch_size": 1, "packing": False, "class_weights": "1,1e5"}
    half = Rig(data, model=tiny_model(num_hidden_layers=1), precision="float16", **flags)
    before, scale = half.weights(), half.optimizer.state()["loss_scale"].numpy()

    (report,) = half.train(1)
    assert (report["skipped"], report["diverged"]) == (1, 0)
    assert half.optimizer.state()["loss_scale"].numpy() == scale / 2
    for name, weight in half.network.named_weights().items():
        for copy in copies(weight):
            np.testing.assert_array_equal(copy, before[name])

    assert half.train(10)[-1]["skipped"] == 0
    assert 0 < relative_error(half.weights(), before) < 1

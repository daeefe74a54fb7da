"""The memory estimate against what compilers set aside."""

import dataclasses

import pytest

from tests import tiny
from tools.bench.gpu import fit
from tools.bench.xla_memory import update_bytes
from tpukit.config import Config
from tpukit.data.tokenizing import Tokenizing
from tpukit.devices import host, table
from tpukit.models.architecture import Architecture
from tpukit.models.heads import Classifier, MaskedLM
from tpukit.models.spec import ModelSpec
from tpukit.planner import memory
from tpukit.planner.layout import Layout
from tpukit.tasks import task_class

GPU = table.lookup("h100")


@pytest.mark.parametrize("measured", fit.read(), ids=lambda each: each.job)
def test_the_estimate_is_close_to_each_measurement_on_a_gpu(measured):
    assert -0.05 <= measured.memory_error <= 0.15


def test_tile_padding_is_counted():
    model, layout = Architecture(Classifier.sized(fit.bert(2, 192), 2)), Layout(8, 1, 128, 1, 8)
    plain, tiled = (memory.estimate(model, layout, kind) for kind in (GPU, table.lookup("v3-8")))
    assert tiled.activations > 1.1 * plain.activations
    assert tiled.weights > 1.01 * plain.weights  # most matrices have a way round that pads little


def test_the_gradients_that_gpus_reduce_are_counted():
    model = Architecture(Classifier.sized(fit.bert(12, 768), 2))
    one, two = (memory.estimate(model, Layout(2, n, 16, 1, 1), GPU) for n in (1, 2))
    assert two.estimate == pytest.approx(one.estimate + one.gradient_sums, rel=0.02)


def test_a_pass_of_spilled_rows_takes_as_much_as_in_a_loop_of_them():
    model = Architecture(MaskedLM(fit.bert(6, 768, 250002)))
    loop = Layout(14, 1, 512, 80, 7, precision="float16")
    spilling = dataclasses.replace(loop, micro_batch_size=8, full_passes=1, spill_rows=7)
    needs = [memory.estimate(model, layout, GPU).estimate for layout in (loop, spilling)]
    assert needs[0] <= needs[1] < 1.1 * needs[0]


@pytest.mark.slow
def test_recompute_saves_memory_in_xla_and_the_estimate_is_close():
    spec = fit.bert(8, 128, vocab_size=1000)
    task = task_class("classification").of(Config.from_options(), Tokenizing(None, spec, 512))
    task = task.settled(None)
    activations = {}
    for policy in ("none", "attention", "full"):
        layout = Layout(8, 1, 512, 1, 4, policy)
        estimate = memory.estimate(task.architecture, layout, host.cpu())
        actual = update_bytes(task, layout)
        assert estimate.estimate == pytest.approx(actual, rel=0.15)
        activations[policy] = actual - dataclasses.replace(estimate, activations=0).estimate
    assert activations["full"] < activations["none"] / 2
    assert activations["full"] < activations["attention"] < 0.9 * activations["none"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "rows", "length", "policy"),
    [
        *(("modernbert", "classification", 4, 512, x) for x in ("none", "attention", "full")),
        ("modernbert", "classification", 1, 4096, "none"),
        ("modernbert", "mlm", 1, 4096, "full"),
        *(("deberta-v2", "classification", 4, 512, x) for x in ("none", "full")),
        ("deberta-v2", "mlm", 16, 128, "none"),
        ("mpnet", "classification", 4, 512, "none"),
        ("electra", "mlm", 4, 512, "none"),
    ],
)
def test_the_estimate_is_close_for_every_kind_of_block(family, task, rows, length, policy):
    shape = {"hidden_size": 256, "num_hidden_layers": 7, "intermediate_size": 384}
    shape.update(vocab_size=1000, max_position_embeddings=length + 2, num_attention_heads=4)
    shape.update(local_attention=128, position_buckets=256, max_relative_positions=512)
    shape.update({"embedding_size": 128} if family == "electra" else {})
    config = {"model_type": family, **tiny.OWN_CONFIG[family], **shape}
    spec = ModelSpec.from_config(config)
    task = task_class(task).of(Config.from_options(), Tokenizing(None, spec, length)).settled(None)
    layout = Layout(2 * rows, 1, length, length // 8 if task.name == "mlm" else 1, rows, policy)
    estimate = memory.estimate(task.architecture, layout, host.cpu()).estimate
    actual = update_bytes(task, layout)
    print(f"{estimate / 2**20:.0f} MiB against {actual / 2**20:.0f}: {estimate / actual - 1:+.0%}")
    assert estimate == pytest.approx(actual, rel=0.15)


def test_a_large_contrastive_batch_never_holds_its_scores_and_the_estimate_is_close():
    spec = fit.bert(1, 128, vocab_size=1000)
    task = task_class("embedding").of(Config.from_options(), Tokenizing(None, spec, 32))
    layout = Layout(16384, 1, 32, 1, 64, extra_texts=16384)
    estimate, actual = (
        memory.estimate(task.architecture, layout, host.cpu()),
        update_bytes(task, layout),
    )
    assert actual < 4 * 16384**2 / 4
    assert estimate.estimate == pytest.approx(actual, rel=0.15)

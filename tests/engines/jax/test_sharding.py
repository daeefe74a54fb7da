"""A sharded optimizer changes memory, and nothing else."""

import dataclasses

import numpy as np
import pytest

import tpukit
from tests import runs, samples
from tests.jobs.test_resume import stop_at, undisturbed
from tests.training.rig import Rig, relative_error
from tools.bench.gpu import fit
from tools.bench.jax_program import update_bytes
from tpukit.config import Maths
from tpukit.engines.jax.connect import connect
from tpukit.models.architecture import Architecture
from tpukit.models.heads import Classifier
from tpukit.planner import memory
from tpukit.planner.layout import Layout
from tpukit.training.step import TrainStep, assemble


@pytest.fixture(scope="module")
def trained(tiny_model):
    """The reports of three updates, and how far the weights moved."""

    def train(**flags):
        maths = {"batch_size": 24, "weight_decay": 0.1, "max_grad_norm": 0.1, "adam_epsilon": 1e-3}
        maths.update(samples.flags("mlm"), learning_rate=1e-2)
        rig = Rig(samples.data("mlm", 41), model=tiny_model(), **maths, **flags)
        before, reports = rig.weights(), rig.train(3)
        return rig, reports, {name: x - before[name] for name, x in rig.weights().items()}

    return train


@pytest.fixture(scope="module")
def plain(trained):
    return trained(packing=False, micro_batch_size=24)


@pytest.mark.parametrize(("replicas", "rows"), [pytest.param(2, 4, marks=pytest.mark.slow), (8, 1)])
def test_sharding_changes_no_result(trained, plain, replicas, rows):
    """The replicas have unequal numbers of passes, and the vocabulary does not divide by them."""
    rig, reports, moved = trained(
        device=f"cpu:{replicas}", shard_optimizer=True, micro_batch_size=rows
    )
    for report, expected in zip(reports, plain[1], strict=True):
        for name in ("loss", "weight", "grad_norm"):
            assert report[name] == pytest.approx(expected[name], rel=1e-5)
    assert relative_error(moved, plain[2]) < 1e-4
    for name in ("mean/embeddings/word/embeddings", "square/block_0/qkv/kernel"):
        whole = rig.optimizer.state()[name].value
        assert [x.data.size for x in whole.addressable_shards] == [whole.size / replicas] * replicas


@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_replicas_sharded_or_not(job, tiny_model, tmp_path):
    job.update(model=tiny_model(num_hidden_layers=1), adam_epsilon=1e-3, packing=False)
    stop_at(2, {**job, "device": "cpu:8", "shard_optimizer": True})
    stop_at(5, job)
    tpukit.train(**{**job, "device": "cpu:2", "shard_optimizer": True})
    found = runs.weights(job["output_dir"])
    for name, expected in runs.weights(undisturbed(job, tmp_path)).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


def test_xla_shows_the_saving_and_the_planner_predicts_it():
    engine, model = connect("cpu:8"), Architecture(Classifier.sized(fit.bert(2, 256, 4000), 2))
    network, optimizer = assemble(engine, model, "float32", Maths(), 10)
    tokens, slots = np.zeros((2, 32), np.int32), np.zeros((2, 1), np.int32)
    packed = {
        **dict.fromkeys(("input_ids", "token_type_ids", "position_ids", "example_ids"), tokens),
        **dict.fromkeys(("picks", "slot_examples", "labels"), slots),
        "rows": np.int32(2),
    }
    found = {}
    for sharded in (False, True):
        layout = dataclasses.replace(Layout(16, 8, 32, 1, 1), sharded=sharded)
        found[sharded] = update_bytes(TrainStep(engine, network, layout, optimizer), packed)
        estimate = memory.estimate(model, layout, engine.accelerator).estimate
        assert estimate == pytest.approx(found[sharded], rel=0.15)
    assert found[True] < 0.55 * found[False]

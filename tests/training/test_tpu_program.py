"""The real train and inference steps, traced for eight TPU cores."""

import json

import pytest

from tests import samples
from tests.tpu_harness import run_on_tpu_build
from tpukit.training.loop import updates_before_next

JOBS = {
    "classification": {"recompute": "none", "layout": {"full_passes": 1, "spill_rows": 1}},
    "regression": {"recompute": "attention"},
    "multilabel": {"recompute": "full", "lora_rank": 2},
    "tagging": {"packing": False},
    "qa": {"micro_batch_size": 8},
    "mlm": {"recompute": "full"},
    "embedding": {"loss": "symmetric", "layout": {"full_passes": 1, "spill_rows": 1}},
    "reranking": {"loss": "listwise"},
    "regression by windows": {"doc_stride": 2, "max_seq_length": 16, "micro_batch_size": 4},
}
GATHERING = ("embedding", "reranking", "regression by windows")


@pytest.fixture(scope="module")
def programs(tiny_model):
    common = {"batch_size": 64, "micro_batch_size": 2}
    common.update(precision="auto", weight_decay=0.01)
    tasks = {name: name.split()[0] for name in JOBS}
    jobs = [
        {**common, **samples.flags(task), **samples.for_tpu(tiny_model, task), **JOBS[name]}
        for name, task in tasks.items()
    ]
    return dict(
        zip(JOBS, run_on_tpu_build("tests.training.tpu_programs", json.dumps(jobs)), strict=True)
    )


@pytest.mark.parametrize("step", ["train", "infer"])
@pytest.mark.parametrize("task", JOBS)
def test_is_one_static_program_with_a_kernel_for_every_op(programs, task, step):
    program = programs[task][step]
    assert program["programs"] == 1
    assert "MatMul" in program["ops"]
    assert program["without_kernel"] == []
    assert program["dynamic_shapes"] == []
    assert not program["outside_compiled"]


@pytest.mark.parametrize("task", JOBS)
def test_reduces_once_after_the_passes_and_never_branches(programs, task):
    train = programs[task]["train"]
    assert train["ops"]["CrossReplicaSum"] == programs[task]["variables"] + 1 + (task in GATHERING)
    assert "CrossReplicaSum" not in train["ops_in_loops"]
    assert ("MatMul" in train["ops_in_loops"]) == (task != "qa")  # whose one pass needs no loop
    assert not {"If", "IfRegion", "Case"} & train["ops"].keys()


@pytest.mark.parametrize("task", JOBS)
def test_only_thin_matmuls_are_float32(programs, task):
    matmuls = programs[task]["train"]["matmuls"]
    assert len(matmuls) > 20
    wide = [(a, b) for a, b in matmuls if {a[0], b[0]} != {"bfloat16"} and min(*a[1:], *b[1:]) > 3]
    assert len(wide) == 6 * (task == "embedding"), wide  # its scores, forwards and backwards


def test_a_long_text_has_a_pass_of_its_own(programs):
    assert [programs[task]["tiers"] for task in ("classification", "mlm")] == [2, 1]


def test_several_updates_run_in_one_host_call(programs):
    assert programs["classification"]["host_loops"] == 1


def test_a_host_call_stops_at_whatever_is_due_next():
    step, stops = 0, []
    while step < 47:
        step += updates_before_next(step, (10, None, 25), most=min(47 - step, 8))
        stops.append(step)
    assert stops == [8, 10, 18, 20, 25, 30, 38, 40, 47]

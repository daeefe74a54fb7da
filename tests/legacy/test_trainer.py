"""The trainer on what a TPU VM has: Python 3.10, Keras 3.12, transformers 4 and no PyTorch."""

import json

import pytest

import tpukit
from tests import tiny
from tests.tpu_harness import run_on_tpu_build

pytest.importorskip("tf_keras")


def test_trains_predicts_and_traces_for_a_tpu(tmp_path):
    base, trained, data = tmp_path / "base", tmp_path / "trained", tiny.reviews(64)
    tiny.config(dropout=0.1).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    flags = {"from_scratch": True, "learning_rate": 5e-3, "max_steps": 100, "micro_batch_size": 4}
    tpukit.train(model=base, train_data=data, output_dir=trained, device="cpu", **flags)
    answers = tpukit.predict(model=trained, data=data, device="cpu")
    assert [answer["prediction"] for answer in answers] == data["label"]

    job = {"model": str(trained), "data": data, "precision": "auto", "micro_batch_size": 2}
    (found,) = run_on_tpu_build("tests.training.tpu_programs", json.dumps([job]))
    for program in (found["train"], found["infer"]):
        assert program["programs"] == 1
        assert program["without_kernel"] == program["dynamic_shapes"] == []

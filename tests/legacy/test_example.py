"""examples/tf_classifier.py, with and without the lines that it adds."""

import numpy as np
import pytest
import transformers

from tests.keras_fit import cases
from tests.keras_fit.records import write_records
from tests.tpu_harness import run_on_tpu_build
from tools.bench.dropin_memory import SCRIPT, load_example

keras = pytest.importorskip("tf_keras")


def test_it_adds_four_lines():
    assert sum(line.endswith("# tpukit") for line in SCRIPT.read_text().splitlines()) == 4


@pytest.mark.parametrize("number", [2, 8])
@pytest.mark.slow
def test_replicas_reach_the_weights_of_the_unchanged_script(tf_bert, tmp_path, monkeypatch, number):
    random = np.random.default_rng(0)
    rows = [
        {
            "input_ids": random.integers(5, 40, size=8),
            "attention_mask": np.arange(8) < random.integers(2, 9),
            "token_type_ids": [0] * 8,
            "label": [random.integers(2)],
        }
        for _ in range(192)
    ]
    rows = [{name: list(map(int, x)) for name, x in row.items()} for row in rows]
    files = write_records(tmp_path / "records", rows)

    def run(replicas, without):
        strategy = cases.replicas(replicas)
        monkeypatch.setattr(transformers.TFTrainingArguments, "_setup_strategy", strategy)
        flags = {
            "model": tf_bert,
            "train_files": files,
            "test_files": files,
            "max_seq_length": 8,
            "output_dir": tmp_path / str(replicas),
            "num_train_epochs": 1,
            "learning_rate": 1e-3,
            "per_device_train_batch_size": 64 // replicas,
            "per_device_eval_batch_size": 64 // replicas,
        }
        model, scores = load_example(without).main([f"--{k}={v}" for k, v in flags.items()])
        return np.concatenate([weight.ravel() for weight in model.get_weights()]), scores

    start = transformers.TFAutoModelForSequenceClassification.from_pretrained(
        tf_bert, use_safetensors=False
    ).get_weights()
    expected, expected_scores = run(1, without=("tpukit",))
    found, scores = run(number, without=("bfloat16",))
    moved = np.linalg.norm(expected - np.concatenate([weight.ravel() for weight in start]))
    print(f"error relative to the update: {np.linalg.norm(found - expected) / moved:.1e}")
    assert np.linalg.norm(found - expected) < 1e-4 * moved
    assert scores == pytest.approx(expected_scores, rel=1e-5)


def test_its_step_is_a_tpu_program_in_bfloat16(tf_bert):
    program = run_on_tpu_build("tests.legacy.tpu_program", tf_bert)
    assert "MatMul" in program["ops_in_loops"]
    assert {left[0] for left, _ in program["matmuls"]} == {"bfloat16"}

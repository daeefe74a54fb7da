"""How many updates the outer loop hands to a device at a time."""

import dataclasses

import keras
import pytest

import tpukit
from tests import samples
from tpukit import engines
from tpukit.config import Mechanics
from tpukit.training.updater import Updater


@pytest.mark.parametrize(("listening", "expected"), [(False, [1, 3, 3]), (True, [1] * 7)])
def test_a_gpu_runs_on_until_python_is_needed(
    tiny_model, tmp_path, monkeypatch, listening, expected
):
    cpu = engines.connect(Mechanics(device="cpu"))
    gpu = dataclasses.replace(cpu, accelerator=dataclasses.replace(cpu.accelerator, kind="gpu"))
    monkeypatch.setattr(engines, "connect", lambda *_, **__: gpu)
    monkeypatch.setattr("tpukit.training.loop._CALL_SECONDS", 1e9)
    calls, run = [], Updater.run
    monkeypatch.setattr(Updater, "run", lambda self, n: calls.append(n) or run(self, n))
    results = tpukit.train(
        model=tiny_model(num_hidden_layers=1),
        train_data=samples.data("classification", 14),
        output_dir=tmp_path,
        callbacks=[keras.callbacks.Callback()] * listening,
        batch_size=2,
        num_train_epochs=1,
        logging_steps=4,
        packing=False,
    )
    assert (calls, results["steps"]) == (expected, 7)

"""What only JAX does under `model.fit`. The rest is in the tests that are marked `both_engines`."""

import re

import jax
import keras
import numpy as np
import pytest

import tpukit
from tests import tiny
from tests.callbacks import runs
from tests.keras_fit import blocks, cases
from tests.keras_fit.conftest import no_distribution_is_left  # noqa: F401


def compiled_step(model, batch):
    model._symbolic_build(data_batch=batch)
    state = model._get_jax_state(True, True, True, True)
    return jax.jit(lambda *given: model.train_step(*given)).lower(state, batch).compile()


def test_each_device_holds_a_micro_batch_of_its_own_examples():
    replicas = tpukit.connect("cpu:8")
    with replicas.scope():
        model = tpukit.accumulate(runs.regressor(keras, replicas=8), 3)
    x = np.ones((8 * 6, 4), "float32")
    x = jax.device_put(x, replicas.get_data_layout(x.shape).backend_layout)
    program = compiled_step(model, (x, x)).as_text()
    assert replicas.num_replicas_in_sync == 8
    assert "f32[3,4]" in program
    assert set(re.findall(r" (all-[\w-]+|collective-[\w-]+)\(", program)) == {"all-reduce"}


@pytest.mark.slow
def test_a_run_after_connect_keeps_to_its_own_devices(tiny_model, tmp_path):
    replicas, data = tpukit.connect("cpu:8"), tiny.reviews(8)
    flags = {"device": "cpu:2", "shard_optimizer": True, "max_steps": 1}
    tpukit.train(
        model=tiny_model(num_hidden_layers=1), train_data=data, output_dir=tmp_path / "run", **flags
    )
    assert tpukit.load(tmp_path / "run")("good")["prediction"] in data["label"]
    assert keras.distribution.distribution() is replicas


@pytest.mark.slow
def test_recompute_saves_memory_and_none_undoes_it():
    model, ids = blocks.encoder(keras, 6), np.ones((2, 128), "int32")
    model.compile("sgd", cases.entropy(keras))

    def needed(policy):
        tpukit.recompute(model, policy)
        return compiled_step(model, (ids, ids)).memory_analysis().temp_size_in_bytes

    assert needed("full") < needed("none") / 3


def test_the_callbacks_leave_the_state_on_the_devices_between_steps(tmp_path):
    model, synced = runs.regressor(keras), []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: synced.append(model._jax_state_synced)
    )
    ours = [tpukit.callbacks.Checkpoint(tmp_path, save_steps=4), tpukit.callbacks.Throughput()]
    with pytest.warns(match="shuffle"):
        model.fit(runs.batches(), verbose=0, callbacks=[watch, *ours])
    assert np.flatnonzero(synced).tolist() == [0, 1, 4]  # at the start, once compiled, and to save

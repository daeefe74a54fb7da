"""What only JAX does under `model.fit`. The rest is in the tests that are marked `both_engines`."""

import re

import jax
import keras
import numpy as np
import pytest

import tpukit
from tests.callbacks import runs
from tests.keras_fit import blocks
from tests.keras_fit.conftest import no_distribution_is_left  # noqa: F401


def compiled_step(model, batch):
    model._symbolic_build(data_batch=batch)
    state = model._get_jax_state(True, True, True, True)
    return jax.jit(model.train_step).lower(state, batch).compile()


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


def test_recompute_stores_less_for_the_backward_pass_and_none_undoes_it():
    model, ids = blocks.encoder(keras, 4), np.ones((2, 128), "int32")
    weights, others = model.trainable_variables, model.non_trainable_variables

    def stored(policy):
        def backward(values):
            def forward(values):
                return model.stateless_call(values, others, ids, training=True)[0]

            return jax.vjp(forward, values)[1]

        tpukit.recompute(model, policy)
        return sum(
            x.size for x in jax.tree.leaves(jax.eval_shape(backward, [w.value for w in weights]))
        )

    assert stored("full") < stored("none") / 10


def test_the_callbacks_leave_the_state_on_the_devices_between_steps(tmp_path):
    model, synced = runs.regressor(keras), []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: synced.append(model._jax_state_synced)
    )
    ours = [tpukit.callbacks.Checkpoint(tmp_path, save_steps=4), tpukit.callbacks.Throughput()]
    with pytest.warns(match="shuffle"):
        model.fit(runs.batches(), verbose=0, callbacks=[watch, *ours])
    assert np.flatnonzero(synced).tolist() == [0, 1, 4]  # at the start, once compiled, and to save

"""A pretrained model's packed step for `fit`, exported for eight TPU cores."""

import dataclasses

import jax
import keras
import numpy as np
import pytest

import tpukit
from tpukit.devices import backends, table
from tpukit.engines.jax.connect import engine_of
from tpukit.keras_fit.packed import on_jax
from tpukit.keras_fit.packed.dispatch import Dispatcher


class Exporting(on_jax.Step):
    def program(self, method):
        exported = jax.export.export(self.pure(method), platforms=["tpu"])
        return lambda state, batch: exported((), state, batch)


@pytest.mark.slow
def test_the_step_is_a_static_program_for_a_fifth_of_the_rows(tiny_model):
    model = tpukit.from_pretrained(tiny_model(dropout=0.1, max_position_embeddings=128))
    model.network.precision = "bfloat16"
    model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), metrics=["accuracy"])
    real = np.arange(128) < np.random.default_rng(0).integers(3, 24, size=(1024, 1))
    data = {"input_ids": 7 * real, "attention_mask": 1 * real}, real[:, 9].astype("int32")
    model._symbolic_build(data_batch=data)
    tpu = backends.driving("jax", table.lookup("v3-8"))
    engine = dataclasses.replace(engine_of(jax.devices()[:8]), accelerator=tpu)
    program, batch = Dispatcher(model, "train", engine, Exporting, lambda x: x).prepare(data)

    exported = program(model._get_jax_state(True, True, True, True), batch)
    text = exported.mlir_module()
    assert exported.nr_devices == 8
    assert "tensor<?" not in text and "xbf16>" in text and "all_reduce" in text
    assert batch.rows["rows"].max() < 128 / 5

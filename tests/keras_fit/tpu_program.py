"""Traces a pretrained model's Keras steps for eight TPU cores, and checks them."""

import dataclasses
import json
import sys

import keras
import numpy as np
import tensorflow as tf

import tpukit
from tests import tpu_harness
from tpukit.engines.tensorflow.connect import tpu_engine
from tpukit.errors import UsageError
from tpukit.keras_fit.packed.dispatch import Dispatcher
from tpukit.keras_fit.packed.on_tensorflow import Step


def compiled(strategy, folder, task):
    with strategy.scope():
        model = tpukit.from_pretrained(folder, task)
        model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), metrics=["accuracy"])
        model.optimizer.build(model.trainable_variables)
    return model


def packed(strategy, folder, task, method):
    """For 1,024 short texts that are padded to 128."""
    model, random = compiled(strategy, folder, task), np.random.default_rng(0)
    real = np.arange(128) < random.integers(3, 24, size=(1024, 1))
    words = np.where(real & (random.random(real.shape) < 0.15), 1, -100)
    labels = real[:, 9].astype("int32") if task == "classification" else words
    batch = {"input_ids": 7 * real, "attention_mask": 1 * real}, labels
    model._maybe_symbolic_build(data_batch=batch)
    dispatcher = Dispatcher(model, method, tpu_engine(strategy, "v3"), Step, model._fetch)
    program, inputs = dispatcher.prepare(batch)
    traced = program.__wrapped__.get_concrete_function(inputs)
    found = dataclasses.asdict(tpu_harness.check_program(traced))
    return {**found, "rows": int(inputs.rows["rows"].max())}


def accumulated(strategy, folder):
    """The step that keeps the padding, as that of any other model does."""
    model = tpukit.recompute(tpukit.accumulate(compiled(strategy, folder, "tagging"), 2))

    @tf.function(autograph=False)
    def step(batch):
        return strategy.run(model.train_step, (batch,))

    def trace(size):
        tokens = tf.TensorSpec([size, 16], tf.int32)
        return step.get_concrete_function(({"input_ids": tokens}, tokens))

    result = dataclasses.asdict(tpu_harness.check_program(trace(8)))
    try:
        trace(None)
    except UsageError as error:
        result["refusal"] = str(error)
    return result


def main(folder, *steps):
    """A step is "accumulated", or a task and a method, such as "mlm:train"."""
    strategy = tpu_harness.tpu_strategy()
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    found = [
        packed(strategy, folder, *step.split(":")) if ":" in step else accumulated(strategy, folder)
        for step in steps
    ]
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])

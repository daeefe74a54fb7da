"""Traces a Keras 3 step with accumulation and recompute for eight TPU cores, and checks it."""

import dataclasses
import json
import sys

import keras
import tensorflow as tf

import tpukit
from tests import tpu_harness
from tpukit.errors import UsageError


def main(folder):
    strategy = tpu_harness.tpu_strategy()
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    with strategy.scope():
        model = tpukit.from_pretrained(folder, "tagging")
        model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), metrics=["accuracy"])
        model.optimizer.build(model.trainable_variables)
    tpukit.recompute(tpukit.accumulate(model, 2))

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
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])

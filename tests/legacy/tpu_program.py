"""Traces the step of examples/tf_classifier.py for eight TPU cores, with dropout, and checks it."""

import dataclasses
import json
import sys
from types import SimpleNamespace

import tensorflow as tf

from tests import tpu_harness
from tools.bench.dropin_memory import load_example
from tpukit.callbacks.throughput import real_tokens
from tpukit.keras_fit.lines import line_of


def main(folder):
    strategy, example = tpu_harness.tpu_strategy(), load_example()
    args = SimpleNamespace(strategy=strategy, learning_rate=1e-5)
    model = example.build(example.Inputs(folder, "", ""), args)
    for layer in model.submodules:
        if isinstance(layer, example.keras.layers.Dropout):
            layer.rate = 0.1

    line_of(model).tally(real_tokens)  # as Throughput does

    @tf.function
    def step(batch):
        return strategy.run(model.train_step, (batch,))

    tokens = tf.TensorSpec([16, 32], tf.int32)
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), tokens)
    with strategy.scope():
        traced = step.get_concrete_function((inputs, tf.TensorSpec([16], tf.int32)))
    print(json.dumps(dataclasses.asdict(tpu_harness.check_program(traced))))


if __name__ == "__main__":
    main(sys.argv[1])

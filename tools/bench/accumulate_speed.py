"""Times `accumulate` against Keras's own accumulation, and what the callbacks add to a step.

    python -m tools.bench.accumulate_speed

The model is a BERT-shaped stack of Keras's own layers, on one device. Both sides make updates of
32 examples of 64 tokens, from 4 micro-batches. Their rounds alternate, and the medians are given.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tpukit

WIDTH, LAYERS, WORDS, LENGTH = 256, 4, 30522, 64
BATCH, PASSES, UPDATES, ROUNDS = 32, 4, 3, 7


def encoder(**adam_options: Any) -> keras.Model:
    layers = keras.layers
    ids = keras.Input([LENGTH], dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(ids)
    for _ in range(LAYERS):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, WIDTH // 4)(x, x))
        inner = layers.Dense(4 * WIDTH, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(WIDTH)(inner)))
    model = keras.Model(ids, layers.Dense(2)(x[:, 0]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-5, **adam_options), loss, metrics=["accuracy"])
    return model


def timer(model: keras.Model, batch_size: int) -> Callable[[], float]:
    """Returns a call that gives the seconds of an update."""
    ids = np.random.default_rng(0).integers(WORDS, size=(BATCH * UPDATES, LENGTH), dtype="int32")
    data = tf.data.Dataset.from_tensor_slices((ids, ids[:, 0] % 2)).batch(batch_size, True)

    def seconds() -> float:
        started = time.perf_counter()
        model.fit(data, verbose=0, shuffle=False)
        return (time.perf_counter() - started) / UPDATES

    seconds()  # compiles
    return seconds


def callback_seconds(model: keras.Model, steps: int = 20_000) -> float:
    """The time of the hooks that run at each step. It is far below the noise of timing a step."""
    ours = tpukit.callbacks
    logs = {"loss": tf.constant(1.0), "accuracy": tf.constant(1.0)}
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [ours.Checkpoint(folder), ours.Throughput(), ours.Memory()]
        callbacks += [ours.EvalResults(folder), ours.SavePretrained(folder)]
        model.save_pretrained = lambda folder: None  # what it does at the end is no part of a step
        hooks = keras.callbacks.CallbackList(callbacks, model=model, steps=steps, epochs=1)
        hooks.on_train_begin()
        hooks.on_epoch_begin(0)
        started = time.perf_counter()
        for step in range(steps):
            hooks.on_train_batch_begin(step)
            hooks.on_train_batch_end(step, logs)
        seconds = (time.perf_counter() - started) / steps
        hooks.on_train_end()
    return seconds


def main() -> None:
    model = tpukit.accumulate(encoder(), BATCH // PASSES)
    timers = (
        timer(model, BATCH),
        timer(encoder(gradient_accumulation_steps=PASSES), BATCH // PASSES),
    )
    rounds = [[seconds() for seconds in timers] for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"tpukit.accumulate:             {ours * 1e3:.0f} ms an update")
    print(f"gradient_accumulation_steps=4: {theirs * 1e3:.0f} ms an update")
    added = callback_seconds(model)
    print(f"all five callbacks:            {added * 1e6:.0f} us a step, {added / ours:.3%}")


if __name__ == "__main__":
    main()

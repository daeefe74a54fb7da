"""Compares `model.fit` of a pretrained model with `tpukit.train`, and with Keras's padded step.

    python -m tools.bench.dropin_speed SST2_TSV {train,fit,padded,flops} [--updates=40]

DistilBERT is trained by AdamW on texts that `fit` gets padded to 128. The first three time updates
of 32 on this machine, on the backend that KERAS_BACKEND names, and give the median of the later
ones. `flops` counts the matmuls in a core's XLA program for an update of 1,024 on a v3-8.
"""

import argparse
import csv
import dataclasses
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tpukit

MODEL, LENGTH, BATCH, TPU_BATCH = "distilbert/distilbert-base-uncased", 128, 32, 1024
RATE, DECAY = 2e-5, 0.01

Rows = list[list[str]]


def sampled(file: Path, number: int) -> Rows:
    with file.open() as lines:
        _, *rows = csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    return random.Random(0).sample(rows, number)


def tokenized(rows: Rows) -> tuple[dict[str, np.ndarray], np.ndarray]:
    from transformers import AutoTokenizer

    texts, labels = zip(*rows, strict=True)
    options = {"padding": "max_length", "max_length": LENGTH, "return_tensors": "np"}
    return dict(AutoTokenizer.from_pretrained(MODEL)(texts, **options)), np.array(labels, "int32")


def compiled() -> Any:
    import keras

    model = tpukit.from_pretrained(MODEL)
    model.compile(keras.optimizers.AdamW(RATE, DECAY, global_clipnorm=1.0), metrics=["accuracy"])
    return model


def seconds(side: str, rows: Rows) -> list[float]:
    """Of each update. The first one's are counted from before the model is loaded."""
    strategy = tpukit.connect("cpu", precision="float32")
    import keras

    times = [time.perf_counter()]

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            float(logs["loss"])  # waits for the update
            times.append(time.perf_counter())

    clock = Clock()
    if side == "train":
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "train.tsv")
            file.write_text("".join(f"{a}\t{b}\n" for a, b in [["sentence", "label"], *rows]))
            tpukit.train(
                model=MODEL,
                train_files=str(file),
                output_dir=f"{folder}/run",
                batch_size=BATCH,
                max_seq_length=LENGTH,
                num_train_epochs=1,
                learning_rate=RATE,
                weight_decay=DECAY,
                precision="float32",
                callbacks=[clock],
            )
    else:
        with strategy.scope():
            model = compiled()
        if side == "padded":  # a step of the script's own is run as it is
            model.train_step = lambda *given: keras.Model.train_step(model, *given)
        model.fit(*tokenized(rows), BATCH, verbose=0, callbacks=[clock])
    return [after - before for before, after in itertools.pairwise(times)]


def fewer_flops(rows: Rows) -> float:
    import keras
    import tensorflow as tf

    from tools.bench import hlo
    from tpukit.devices import table
    from tpukit.engines.tensorflow.engine import TensorFlow
    from tpukit.keras_fit.packed.dispatch import Dispatcher
    from tpukit.keras_fit.packed.on_tensorflow import Step
    from tpukit.planner import speed

    @dataclasses.dataclass(frozen=True, eq=False)
    class OneCore(Step):
        def program(self, method: str) -> Any:
            def flops(batch: Any) -> float:
                own = batch._replace(rows={name: x[0] for name, x in batch.rows.items()})
                passes, _ = speed.computed(self.layout, batch.rows["rows"][:1])
                assert self.layout.stages[0].passes == 1, "only the rows that spill are in a loop"
                if not program:
                    program.extend(lowered(self.train, own))
                return hlo.flops(program, passes - 1)

            program: list[hlo.Instruction] = []
            return flops

    def lowered(step: Any, batch: Any) -> list[hlo.Instruction]:
        batch = keras.tree.map_structure(lambda x: x if x is None else tf.constant(x), batch)
        return hlo.instructions(tf.function(step, jit_compile=True, autograph=False), batch)

    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    model, device = compiled(), table.lookup("v3-8")
    one_core = tokenized(rows[: TPU_BATCH // device.replicas])
    model._symbolic_build(data_batch=one_core)
    engine = TensorFlow(device, tf.distribute.get_strategy())
    dispatcher, counts = Dispatcher(model, "train", engine, OneCore, lambda x: x), []
    for start in range(0, len(rows), TPU_BATCH):
        prepared = dispatcher.prepare(tokenized(rows[start : start + TPU_BATCH]))
        assert prepared
        counts.append(prepared[0](prepared[1]))
    return hlo.flops(lowered(model.train_step, one_core)) / statistics.mean(counts)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("side", choices=("train", "fit", "padded", "flops"))
    parser.add_argument("--updates", type=int, default=40)
    given = parser.parse_args()
    if given.side == "flops":
        print(f"{fewer_flops(sampled(given.file, given.updates * TPU_BATCH)):.2f}x fewer FLOPs")
        return
    first, *rest = seconds(given.side, sampled(given.file, given.updates * BATCH))
    later = rest[len(rest) // 4 :]
    print(
        f"{given.side}: {first:.1f} s to the first update, then a median of "
        f"{statistics.median(later):.3f} s and a mean of {statistics.mean(later):.3f} s"
    )


if __name__ == "__main__":
    main()

"""Counts the work of an update on a v3-8, against the padded step that transformers runs.

    python -m tools.bench.tpu_work DATA_FOLDER

FLOPs are those of the matmuls in the rows that the busiest replica computes on real batches. The
planner counts them, and a test holds its count to the XLA program's.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench import hlo
from tpukit.config import Config
from tpukit.data.manifest import Records
from tpukit.data.preparing import Request
from tpukit.devices import startup, table
from tpukit.jobs.job import Job
from tpukit.jobs.plan import planner_for
from tpukit.planner import speed
from tpukit.planner.layout import Layout
from tpukit.tasks import Task

BERT = {"model": "google-bert/bert-base-uncased"}
DATA: dict[str, tuple[str, dict[str, Any]]] = {
    "SST-2": ("sst2/train.tsv", BERT),
    "SICK": ("sick/SICK_train.txt", BERT),
    "MRPC": ("mrpc/train.tsv", BERT),
    "MLM": (
        "wikitext2/valid.txt",
        {
            "model": "FacebookAI/roberta-base",
            "task": "mlm",
            "from_scratch": True,
            "config_overrides": "num_hidden_layers=6,vocab_size=60000",
        },
    ),
}
BATCH_SIZES = (1024, 128, 32)
MOST_UPDATES = 100
DEVICE = table.lookup("v3-8", None)


def padded_flops(task: Task) -> float:
    """Of one example padded to the full length: every block runs on every token."""
    import tensorflow as tf

    from tpukit.engines.tensorflow.compilers import OpByOp
    from tpukit.models.mode import Mode
    from tpukit.models.network import Network

    network, mode = Network(task.architecture, "bfloat16"), Mode(OpByOp())

    def gradients(ids: tf.Tensor) -> Any:
        rows = dict.fromkeys(("input_ids", "token_type_ids", "position_ids", "example_ids"), ids)
        with tf.GradientTape() as tape:
            states = network.encode(rows, mode)
            logits = network.logits(states[:, :1] if task.head.reads == "first" else states, mode)
        return tape.gradient(logits, [weight.value for weight in network.weights])

    step = tf.function(gradients, jit_compile=True, autograph=False)
    return hlo.flops(hlo.instructions(step, tf.zeros([1, task.tokenizing.max_length], tf.int32)))


def rows_filled(task: Task, records: Records, layout: Layout) -> np.ndarray:
    """Those of the busiest replica, in each full update at the start of an epoch."""
    from tpukit.data.pipeline import Feed

    updates = Feed(records, layout, task.targets(records.manifest)).training(seed=0, first_step=0)
    number = min(records.examples // layout.batch_size, MOST_UPDATES)
    return np.array([max(packed["rows"]) for packed in updates.take(number)])


def report(name: str, task: Task, layout: Layout, filled: np.ndarray, padded: float) -> None:
    passes, rows = speed.computed(layout, filled)
    flops = rows * speed.row_flops(
        task.architecture, layout.row_length, layout.slots, layout.recompute
    )
    fewer = padded * layout.batch_size / layout.replicas / flops
    print(
        f"| {name} | {layout.batch_size:,} | {passes:.2f} | {rows:.1f} | {fewer:.2f}x |", flush=True
    )


def main(folder: Path, cache_dir: str) -> None:
    startup.load_tensorflow()
    print("| Data | Batch | Passes | Rows | Fewer FLOPs by |")
    for name, (file, flags) in DATA.items():
        given = {"train_files": str(folder / file), "cache_dir": cache_dir, **flags}
        job = Job(Config.from_options(max_seq_length=128, **given))
        with job.cache:
            records = job.records(job.find("train_files"), Request(shuffled=True, labelled=True))
        job.task = job.task.settled(records.manifest)
        planner, padded = job.planner(records.manifest, DEVICE), padded_flops(job.task)
        for size in BATCH_SIZES:
            layout = dataclasses.replace(planner, batch_size=size).choose().layout
            report(name, job.task, layout, rows_filled(job.task, records, layout), padded)

    large = {"model": "google-bert/bert-large-uncased", "batch_size": 128, "accelerator": "v3-8"}
    task, planner = planner_for(Job(Config.from_options(**large)))
    layout = planner.choose().layout
    report("bert-large", task, layout, np.array([layout.max_rows]), padded_flops(task))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), scratch)

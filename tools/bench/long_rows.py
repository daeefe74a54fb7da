"""What long texts cost ModernBERT-base on one core of a v5e, by XLA's own program.

    python -m tools.bench.long_rows memory
    python -m tools.bench.long_rows outlier DATA_FOLDER

`memory` is the buffer assignment of XLA:CPU, which widens bfloat16, and so overstates activations.
`outlier` counts the matmul FLOPs of an epoch of SST-2, with and without one text of 8,192 tokens.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Any

from tools.bench import hlo
from tools.bench.race import samples
from tools.bench.xla_memory import compiled_update, update_bytes
from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.devices import startup, table
from tpukit.devices.table import GIB
from tpukit.jobs.job import Job
from tpukit.jobs.plan import planner_for
from tpukit.models.attention import blocks
from tpukit.planner import speed
from tpukit.planner.report import describe_layout

MODEL = {"model": "answerdotai/ModernBERT-base", "task": "classification", "batch_size": 32}
DEVICE, LONGEST, SHORT_TEXTS = "v5e-1", 8192, 3000


def memory() -> None:
    for length in (LONGEST // 2, LONGEST):
        flags = {"max_seq_length": length, "micro_batch_size": 1, "accelerator": DEVICE}
        task, planner = planner_for(Job(Config.from_options(**MODEL, **flags)))
        plan = planner.choose()
        total, state = update_bytes(task, plan.layout), 16 * task.architecture.parameters
        print(
            f"{describe_layout(plan)}: {total / GIB:.2f} GiB, of which {(total - state) / GIB:.2f} "
            f"is not weights, their sums or AdamW's. Planned: {plan.memory.estimate / GIB:.2f}",
            flush=True,
        )


def outlier(folder: Path, cache_dir: str) -> None:
    startup.load_tensorflow()
    job = Job(Config.from_options(**MODEL, cache_dir=cache_dir))
    short = samples.read(folder / "sst2/train.tsv", "classification")[:SHORT_TEXTS]
    corpus = samples.read(folder / "wikitext2/valid.txt", "mlm")
    both = [*short, *samples.documents(corpus, job.tokenizer, [LONGEST + 8])]
    without, with_it = (_epoch_flops(job, rows) for rows in (short, both))
    own = speed.row_flops(job.task.architecture, LONGEST, 1)
    print(
        f"The long text adds {(with_it - without) / 1e12:.2f} TFLOP; its own are {own / 1e12:.2f}"
    )


def _epoch_flops(job: Job, rows: list[dict[str, Any]]) -> float:
    from tpukit.data.pipeline import Feed

    found = job.find("train_files", {name: [row[name] for row in rows] for name in rows[0]})
    records = job.records(found, Request(shuffled=True, labelled=True))
    task = job.task = job.task.settled(records.manifest)
    plan = job.planner(records.manifest, table.lookup(DEVICE)).choose()
    layout, steps = plan.layout, -(-len(rows) // plan.layout.batch_size)
    updates = list(Feed(records, layout, task.targets(records.manifest)).training(0, 0).take(steps))
    total = 0.0
    for stage in layout.stages:
        alone = dataclasses.replace(
            layout.tiers[stage.tier], batch_size=stage.size, micro_batch_size=stage.size
        )
        alone = dataclasses.replace(alone, spill_rows=0, long=None)
        filled = (int(packed[f"{stage.tier}rows"][0]) - stage.start for packed in updates)
        passes = sum(min(max(-(-left // stage.size), 0), stage.passes) for left in filled)
        program = hlo.instructions(*compiled_update(task, alone))
        total += passes * hlo.flops(program, alone.row_length // blocks.SIZE)  # its only loops
    print(f"{describe_layout(plan)}: {total / 1e12:.2f} TFLOP", flush=True)
    return total


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        memory() if sys.argv[1] == "memory" else outlier(Path(sys.argv[2]), scratch)

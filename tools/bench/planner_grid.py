"""Compares the planner's float32 estimate with XLA's buffer assignment, as a Markdown table.

    python -m tools.bench.planner_grid [--only=fitted] [--cache=measured.json]

The constants in tpukit/planner/memory.py were set from the fitted cases alone.
"""

import argparse
import json
import multiprocessing
from pathlib import Path
from typing import NamedTuple

from tools.bench.xla_memory import update_bytes
from tpukit.config import Config
from tpukit.data.tokenizing import Tokenizing
from tpukit.devices.table import GIB
from tpukit.models.spec import ModelSpec
from tpukit.planner import memory
from tpukit.planner.layout import Layout, round_up
from tpukit.tasks import Task, task_class


class Case(NamedTuple):
    layers: int
    width: int
    length: int
    rows: int
    recompute: str
    task: str = "classification"
    lora_rank: int = 0
    passes: int = 2
    vocabulary: int = 30522

    def build(self) -> tuple[Task, Layout]:
        spec = ModelSpec.from_config(
            {
                "model_type": "bert",
                "num_hidden_layers": self.layers,
                "hidden_size": self.width,
                "num_attention_heads": self.width // 64,
                "intermediate_size": 4 * self.width,
                "vocab_size": self.vocabulary,
            }
        )
        config = Config.from_options(lora_rank=self.lora_rank)
        task = task_class(self.task)(config, Tokenizing(None, spec, self.length))
        task.settle(None)
        scored = task.full_workload().most_scored
        slots = scored if scored == 1 else round_up(scored, 8)
        return task, Layout(
            self.rows * self.passes, 1, self.length, slots, self.rows, self.recompute
        )


GRID = {
    "fitted": [
        Case(3, 256, 128, 64, "none"),
        Case(5, 256, 512, 16, "none"),
        Case(5, 256, 512, 16, "attention"),
        Case(5, 256, 512, 16, "full"),
        Case(5, 256, 128, 1, "none"),
        Case(4, 512, 128, 64, "attention"),
        Case(4, 512, 128, 64, "full"),
        Case(6, 768, 128, 1, "none"),
        Case(6, 768, 128, 8, "none"),
        Case(6, 768, 128, 32, "none", passes=1),
        Case(6, 768, 256, 2, "full", passes=1),
        Case(6, 768, 256, 16, "full"),
        Case(4, 256, 128, 64, "none", "mlm"),
        Case(4, 512, 128, 2, "none", "mlm"),
        Case(3, 384, 512, 16, "full", "mlm"),
        Case(4, 256, 256, 32, "none", "qa"),
        Case(4, 512, 256, 16, "none", lora_rank=8),
    ],
    "held out": [
        Case(2, 128, 512, 32, "none"),
        Case(6, 384, 64, 128, "none"),
        Case(6, 384, 256, 32, "attention"),
        Case(8, 512, 384, 8, "full"),
        Case(12, 768, 128, 32, "none"),
        Case(12, 768, 512, 4, "attention"),
        Case(12, 768, 256, 32, "full"),
        Case(4, 1024, 512, 2, "none"),
        Case(4, 1024, 64, 4, "attention", passes=1),
        Case(3, 768, 128, 16, "none", vocabulary=250002),
        Case(6, 768, 128, 32, "none", "mlm", vocabulary=60000),
        Case(3, 256, 256, 32, "full", "mlm", vocabulary=50265),
        Case(3, 512, 384, 8, "attention", "mlm"),
        Case(4, 384, 384, 16, "attention", "qa"),
        Case(4, 384, 128, 32, "none", "tagging"),
        Case(3, 512, 256, 16, "none", "multilabel"),
        Case(3, 512, 128, 32, "full", "regression"),
        Case(6, 768, 128, 32, "none", lora_rank=16),
        Case(4, 384, 512, 8, "full", "tagging", lora_rank=8),
    ],
}


def measure(case: Case) -> int:
    return update_bytes(*case.build())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=GRID)
    parser.add_argument("--cache", type=Path, help="keeps XLA's figures between runs")
    options = parser.parse_args()
    measured = (
        json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    )

    # TensorFlow never frees a compiled function's variables, so the process is renewed.
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=3)
    print("| Set | Layers x width | Task | Passes x rows x length | Recompute | XLA, GiB | Error |")
    print("|---|---|---|---|---|--:|--:|")
    for name in [options.only] if options.only else GRID:
        for case in GRID[name]:
            task, layout = case.build()
            if repr(case) not in measured:
                measured[repr(case)] = pool.apply(measure, (case,))
                if options.cache:
                    options.cache.write_text(json.dumps(measured))
            actual = measured[repr(case)]
            error = memory.estimate(task.architecture, layout).estimate / actual - 1
            notes = ", LoRA" * bool(case.lora_rank)
            notes += f", {case.vocabulary:,} words" * (case.vocabulary != 30522)
            print(
                f"| {name} | {case.layers} x {case.width} | {case.task}{notes} "
                f"| {case.passes} x {case.rows} x {case.length} | {case.recompute} "
                f"| {actual / GIB:.2f} | {error:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

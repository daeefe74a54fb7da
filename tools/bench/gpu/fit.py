"""Fits the planner's costs to measured updates, and shows the errors of its time and memory.

    python -m tools.bench.gpu.fit [FILE.jsonl]

The file holds lines from `race --save`, and from `buffers`, which have no time. The jobs that
it shows as held out shape no constant.
"""

import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize

from tools.bench.gpu import jobs
from tpukit.devices import table
from tpukit.models.architecture import Architecture
from tpukit.models.heads import HEADS
from tpukit.models.spec import ModelSpec
from tpukit.planner import memory, speed
from tpukit.planner.layout import Layout

MEASURED = Path(__file__).with_name("measured.jsonl")
_FITTED = {*jobs.FITTED, "sst2-32", "sst2-1024", "articles-32"}


def bert(layers: int, hidden_size: int, vocab_size: int = 30522) -> ModelSpec:
    sizes = jobs.sizes(layers, hidden_size, vocab_size=vocab_size)
    return ModelSpec.from_config({"model_type": "bert", **sizes})


@dataclasses.dataclass(frozen=True)
class Measurement:
    job: str
    model: Architecture
    layout: Layout
    parts: speed.Parts
    seconds: float | None
    bytes: int

    @classmethod
    def of(cls, line: dict[str, Any]) -> "Measurement":
        task, outputs, lora_rank = line["head"]
        head = HEADS[task].sized(bert(**line["model"]), outputs)
        model, layout = Architecture(head, lora_rank), Layout(**line["layout"])
        device = table.gpu_by_product_name(line.get("device", "H100"), memory_gib=0)
        parts = speed.parts(model, layout, device, *speed.computed(layout, np.array(line["rows"])))
        seconds = line["ms"] / 1e3 if "ms" in line else None
        return cls(line["job"], model, layout, parts, seconds, line["bytes"])

    @property
    def held_out(self) -> bool:
        return self.job not in _FITTED

    @property
    def time_error(self) -> float | None:
        return speed.seconds(self.parts) / self.seconds - 1 if self.seconds else None

    @property
    def memory_error(self) -> float:
        return (
            memory.estimate(self.model, self.layout, table.lookup("h100")).estimate / self.bytes - 1
        )


def read(path: Path = MEASURED) -> list[Measurement]:
    return [Measurement.of(json.loads(line)) for line in path.read_text().splitlines()]


def fitted_costs(parts: Sequence[speed.Parts], seconds: Sequence[float]) -> speed.Parts:
    """The least relative error, given that no part runs faster than the device's peak.

    Matmuls and sweeps grow together, so one device barely tells them apart. A weak pull toward the
    usual two thirds of peak keeps their shares sensible for other devices.
    """
    pull = 0.1 * np.eye(len(speed.COSTS))
    terms = np.concatenate([np.array(parts) / np.array(seconds)[:, None], pull])
    wanted = np.concatenate([np.ones(len(seconds)), 1.5 * pull.diagonal()])
    found = scipy.optimize.lsq_linear(terms, wanted, bounds=(1, np.inf))
    return speed.Parts(*found.x.round(2).tolist())


def costs_from(measured: Sequence[Measurement]) -> speed.Parts:
    timed = [(each.parts, each.seconds) for each in measured if each.seconds and not each.held_out]
    return fitted_costs([parts for parts, _ in timed], [seconds for _, seconds in timed])


def main(path: Path) -> None:
    measured = read(path)
    print(f"Fitted: {costs_from(measured)}\nIn use: {speed.COSTS}\n")
    print("| Job | Layers x width | Rows x length | Recompute | GiB | Error | ms | Error |")
    print("|---|---|---|---|--:|--:|--:|--:|")
    for each in measured:
        spec, layout = each.model.spec, each.layout
        time = f"{each.seconds * 1e3:.1f} | {each.time_error:+.0%}" if each.seconds else "|"
        print(
            f"| {each.job}{' (held out)' * each.held_out} | {spec.layers} x {spec.hidden_size} "
            f"| {layout.micro_batch_size} x {layout.row_length} | {layout.recompute} "
            f"| {each.bytes / table.GIB:.2f} | {each.memory_error:+.0%} | {time} |"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else MEASURED)

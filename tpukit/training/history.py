"""What a run has seen so far. It is saved in each checkpoint, so a resumed run reports the same."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from tpukit.runs.results import LOWER_IS_BETTER


@dataclasses.dataclass
class History:
    """Attributes:
    step: Updates made. The data position follows from it.
    reported: The last step whose evaluation and log line, if any were due, are done.
    lines: metrics.jsonl.
    window: Sums over the updates since the last line.
    """

    step: int = 0
    reported: int = 0
    lines: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    window: dict[str, float] = dataclasses.field(default_factory=dict)
    best_step: int | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False  # by a callback

    def add(self, updates: int, report: Mapping[str, float], seconds: float) -> None:
        self.step += updates
        for name in ("loss", "weight", "examples", "tokens", "computed_tokens", "skipped"):
            self.window[name] = self.window.get(name, 0.0) + report[name]
        self.window["seconds"] = self.window.get("seconds", 0.0) + seconds
        norm = report["grad_norm"]
        self.window["learning_rate"] = report["learning_rate"]
        self.window["grad_norm"] = norm if math.isfinite(norm) else self.window.get("grad_norm", 0)

    def close_line(
        self, mfu_per_token: float | None, scores: Mapping[str, float]
    ) -> dict[str, Any]:
        window, self.window = self.window, {}
        line = {"step": self.step, **rates(window, mfu_per_token)}
        line.update({f"eval_{name}": x for name, x in scores.items() if name != "examples"})
        self.lines.append(line)
        return line

    def compare(self, metric: str, score: float) -> None:
        sign = -1 if metric in LOWER_IS_BETTER else 1
        if self.best_score is None or sign * score > sign * self.best_score:
            self.best_step, self.best_score, self.evaluations_since_best = self.step, score, 0
        else:
            self.evaluations_since_best += 1


def rates(window: Mapping[str, float], mfu_per_token: float | None) -> dict[str, float]:
    line = {
        "loss": window["loss"] / (window["weight"] or 1),
        "learning_rate": window["learning_rate"],
        "grad_norm": window["grad_norm"],
        "examples_per_second": window["examples"] / window["seconds"],
        "tokens_per_second": window["tokens"] / window["seconds"],
        "padding": 1 - window["tokens"] / window["computed_tokens"],
    }
    if mfu_per_token:
        line["mfu"] = line["tokens_per_second"] * mfu_per_token
    if window["skipped"]:
        line["skipped_updates"] = int(window["skipped"])
    return line

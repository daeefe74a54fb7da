"""Shows how a run is going: a bar on a terminal, and plain lines anywhere else."""

import collections
import time
from collections.abc import Mapping
from typing import Any

import rich.console
import rich.progress

from tpukit.console import duration, say


class Progress:
    def __init__(self, step: int, total: int) -> None:
        self._total = total
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=200)
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", completed=step, total=total)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, step: int, rates: Mapping[str, float]) -> None:
        self._recent.append((time.monotonic(), step))
        self._bar.update(self._task, completed=step, description=self._status(step, rates))

    def log(self, line: Mapping[str, Any]) -> None:
        if self._bar.disable:
            say(self._status(line["step"], line))
        if scores := {k.removeprefix("eval_"): x for k, x in line.items() if k.startswith("eval_")}:
            say(f"step {line['step']:,}  evaluation: {describe_scores(scores)}")

    def _status(self, step: int, rates: Mapping[str, float]) -> str:
        text = (
            f"step {step:,}/{self._total:,}  loss {rates['loss']:.4f}  "
            f"{rates['examples_per_second']:,.0f} examples/s  "
            f"{rates['tokens_per_second']:,.0f} tokens/s"
        )
        if len(self._recent) > 1 and step < self._total:
            (start, first), (end, last) = self._recent[0], self._recent[-1]
            text += f"  {duration((end - start) / (last - first) * (self._total - step))} left"
        return text


def describe_scores(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {x:.4f}" for name, x in scores.items() if name != "examples")

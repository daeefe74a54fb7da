"""What a contender is asked to do, and what it answers. Each runs in a process of its own."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    """Attributes:
    command: "train", "evaluate" or "predict".
    file: JSON Lines, with the column names that both sides know.
    precision: The fastest that this CPU computes natively.
    steady: Whether to time training once it is warm, epoch by epoch.
    """

    command: str
    task: str
    model: str
    file: str
    length: int
    precision: str
    batch_size: int = 32
    epochs: int = 3
    steady: bool = False
    learning_rate: float = 2e-5

    def rows(self) -> list[Row]:
        return [json.loads(line) for line in Path(self.file).read_text().splitlines()]


@dataclasses.dataclass(frozen=True)
class Result:
    """Attributes:
    speeds: Real tokens a second, in each epoch but the first.
    seconds: The time of the whole job, less its imports.
    losses: The mean loss of each epoch, or of the evaluation.
    """

    speeds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    predictions: list[Any] = dataclasses.field(default_factory=list)
    seconds: float = 0.0


def serve(contender: Callable[..., Result], imports: Callable[[Job], None] | None = None) -> None:
    """Reads a job from stdin and prints its result. Any arguments go to the contender."""
    job = Job(**json.load(sys.stdin))
    if imports:
        imports(job)
    started = time.perf_counter()
    result = dataclasses.asdict(contender(job, *sys.argv[1:]))
    print(json.dumps({**result, "seconds": time.perf_counter() - started}))

"""Makes what a task decodes into the answer that a user gets."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Any

from tpukit.data.readers import values
from tpukit.errors import UsageError
from tpukit.tasks.base import Scored, Task

Answer = dict[str, Any]


def check_flags(task: Task) -> None:
    if task.config.files.top_k and task.label_form not in ("class", "set"):
        raise UsageError(f"--top_k ranks a text's classes, and the task {task.name} gives none.")


def decoded(task: Task, scored: Scored) -> Iterator[Answer]:
    """The task's answers, with the winner's `probability`, and the `top` if --top_k asks."""
    top_k = task.config.files.top_k
    for answer in task.decode(scored):
        if chances := answer.pop("probabilities", None):
            if isinstance(answer["prediction"], str):
                answer["probability"] = chances[answer["prediction"]]
            if top_k:
                likeliest = heapq.nlargest(top_k, chances, key=chances.__getitem__)
                answer["top"] = [{"label": x, "probability": chances[x]} for x in likeliest]
            else:
                answer["probabilities"] = chances
        yield answer


def placed(place: Mapping[str, Any], answer: Answer) -> Answer:
    """`answer`, after its input's `file` and `row`, if `place` has them, and its `kept` cells."""
    where = {name: value for name, value in place.items() if name != "kept"}
    kept = {name: _plain(cell) for name, cell in place.get("kept", {}).items()}
    if "id" in kept:  # a question's answer has the same
        answer = {name: value for name, value in answer.items() if name != "id"}
    return {**where, **apart(kept, {**where, **answer}), **answer}


def apart(cells: Mapping[str, Any], own: Mapping[str, Any]) -> Answer:
    """The input's `cells`, with `input_` before any name that is also one of our `own`."""
    renamed: Answer = {}
    for name, cell in cells.items():
        free = name
        while free in own or free in renamed or (free != name and free in cells):
            free = f"input_{free}"
        renamed[free] = cell
    return renamed


def _plain(cell: Any) -> Any:
    """Without NumPy's types, NaN or half an emoji, which some formats have no way to write."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return {key: _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, str):
        return values.text(cell)
    return None if cell != cell else cell

"""One file per task: how its examples are encoded, scored, measured and decoded."""

import importlib

from tpukit.tasks.base import Task


def task_class(name: str, doc_stride: int | None = None) -> type[Task]:
    """The task that `tpukit/tasks/<name>.py` defines, or its form for long documents."""
    task = importlib.import_module(f"tpukit.tasks.{name}").TASK
    if doc_stride is None:
        return task
    from tpukit.tasks.documents import BY_WINDOWS

    return BY_WINDOWS.get(task, task)

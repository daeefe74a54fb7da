"""One file per task: how its examples are encoded, scored, measured and decoded."""

import importlib

from tpukit.tasks.base import Task


def task_class(name: str) -> type[Task]:
    """The task that `tpukit/tasks/<name>.py` defines."""
    return importlib.import_module(f"tpukit.tasks.{name}").TASK

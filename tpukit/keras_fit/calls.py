"""Finds the calls of Keras's `fit`, `evaluate` and `predict` that are under way.

Keras tells a dataset nothing of who reads it, and a callback nothing of the data or of a failure.
The stack has all three.
"""

import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def is_a(thing: Any, *class_names: str) -> bool:
    """`isinstance` by name, which covers both Keras lines and imports neither."""
    return any(base.__name__ in class_names for base in type(thing).__mro__)


def running(class_name: str, *methods: str) -> Iterator[FrameType]:
    """This thread's calls of those methods, the innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name in methods and is_a(frame.f_locals.get("self"), class_name):
            yield frame


def is_running(call: FrameType) -> bool:
    """Whether `call` has yet to return or to fail, in whichever thread."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame is call for stack in stacks for frame, _ in stack)


def reader_of(data: Any) -> tuple[Any, str] | None:
    """The model that was given `data`, and the name of the method that it is for."""
    for call in running("Model", "fit", "evaluate", "predict"):
        arguments = call.f_locals
        # On JAX, `predict` reuses the name `x` once it has made its iterator.
        adapter = getattr(arguments.get("epoch_iterator"), "data_adapter", None)
        if arguments.get("x") is data or getattr(adapter, "_dataset", None) is data:
            return arguments["self"], call.f_code.co_name
        if arguments.get("validation_data") is data:
            return arguments["self"], "evaluate"
    return None

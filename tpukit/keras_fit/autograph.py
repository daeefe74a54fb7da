"""Keeps AutoGraph out of tpukit's code, and leaves it as it was for the user's."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

F = TypeVar("F", bound=Callable[..., Any])

status = tf.__internal__.autograph.control_status_ctx
"""Returns whether AutoGraph is on, as a context manager that makes it so again."""


def unconverted(function: F) -> F:
    """Unlike `do_not_convert`, this does not turn AutoGraph off for the layers that it calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def as_keras_would(function: F) -> F:
    """`function` converted if AutoGraph is on, as tf_keras converts a layer's `call`."""
    return tf.__internal__.autograph.tf_convert(function, status(), convert_by_default=False)

"""`tf.function`, for graphs that must be freed with their model."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops


def function(traced: Callable[..., Any], **options: Any) -> Any:
    """For a function that takes any gradients itself, and is never differentiated from outside.

    TensorFlow lists each use of a custom gradient for good, and with it the graph and its weights.
    A tape within the function holds what it needs, so those entries are taken out again.
    """

    @functools.wraps(traced)
    def forgetting(*arguments: Any, **keywords: Any) -> Any:
        registry = ops._gradient_registry._registry
        before = set(registry)
        try:
            return traced(*arguments, **keywords)
        finally:
            for name in set(registry) - before:
                if name.startswith("CustomGradient-"):
                    registry.pop(name, None)

    return tf.function(forgetting, autograph=False, **options)

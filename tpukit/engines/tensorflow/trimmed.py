"""Forward passes that differ in shape. One graph runs them op by op, so none waits to compile."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf


def for_any_shape(graph: Any) -> Callable[[Mapping[str, np.ndarray]], Any]:
    """Calls a `tf.function` on one replica's arrays, whatever their rows and their length."""
    traced = functools.cache(lambda *specs: graph.get_concrete_function({x.name: x for x in specs}))

    def spec(name: str, x: tf.Tensor) -> tf.TensorSpec:
        shape = [None, None, *x.shape[2:]] if x.shape.rank else []
        return tf.TensorSpec(shape, x.dtype, name)

    def run(arrays: Mapping[str, np.ndarray]) -> Any:
        own = {name: tf.constant(x[0]) for name, x in arrays.items()}
        return traced(*(spec(*each) for each in own.items()))(own)

    return run

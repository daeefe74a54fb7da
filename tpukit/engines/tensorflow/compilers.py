"""The three ways in which TensorFlow runs a model: op by op, kernel by kernel, or as a whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpukit.engines.tensorflow import recompute
from tpukit.engines.tensorflow.compact import CompactPlaces, compact_size
from tpukit.models.compiler import Compiler, Function, Places


@dataclasses.dataclass(frozen=True)
class OpByOp(Compiler):
    compact: bool = False

    def after(self, gradient: tf.Tensor, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        return recompute.after(gradient, inputs)

    def recomputed(self, function: Function, x: tf.Tensor) -> tf.Tensor:
        return recompute.recomputed(function, x)

    def scan(self, step: Function, state: Any, like: tf.Tensor) -> tuple[Any, tf.Tensor]:
        def body(index: tf.Tensor, state: Any, found: tf.TensorArray) -> tuple:
            state, row = step(state, index)
            return index + 1, state, found.write(index, row)

        steps = like.shape[0] or tf.shape(like)[0]
        start = 0, state, tf.TensorArray(like.dtype, steps, element_shape=like.shape[1:])
        _, state, found = tf.while_loop(lambda i, *_: i < steps, body, start, parallel_iterations=1)
        return state, tf.ensure_shape(found.stack(), like.shape)

    def places(self, examples: tf.Tensor, score_lines: tf.Tensor | None, slots: bool) -> Places:
        if not self.compact:
            return Places(examples, score_lines)
        # Only one block works on the slots, which does not repay as many compilations.
        return CompactPlaces(examples, score_lines, sizes_per_doubling=2 if slots else 16)

    def computed(self, examples: tf.Tensor) -> tf.Tensor:
        return compact_size(examples) if self.compact else tf.size(examples)


class ByKernel(OpByOp):
    """For a CPU: oneDNN's matmuls, and a small XLA program for each kernel between them."""

    parts = recompute.CPU_PARTS

    def run(self, kernel: Function, *inputs: tf.Tensor | None, **constants: Any) -> Any:
        return recompute.fused(kernel, *inputs, **constants)


class WithinXla(OpByOp):
    def apply(self, kernel: Function, *inputs: tf.Tensor | None, **constants: Any) -> Any:
        return recompute.inlined(kernel, *inputs, **constants)

    def pin(self, *tensors: tf.Tensor) -> Sequence[tf.Tensor]:
        return recompute.barrier(tensors)

"""Ways to run a function so that the backward pass keeps its inputs and nothing else."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tpukit.models.compiler import Function
from tpukit.models.kernels import ADD_BIAS, GRADIENTS
from tpukit.models.reductions import column_sums

Constants = tuple[tuple[str, Any], ...]

CPU_PARTS = 8  # into which a CPU folds a reduction
_program = functools.partial(tf.function, jit_compile=True, autograph=False)
_bias_gradient = _program(functools.partial(column_sums, parts=CPU_PARTS))


def recomputed(function: Function, *inputs: tf.Tensor) -> Any:
    """`function(*inputs)`, run a second time in the backward pass in place of being stored.

    The function may read variables. Any randomness must come from a stateless seed, so that both
    runs draw the same.
    """

    @tf.custom_gradient
    def run(*inputs: tf.Tensor) -> tuple[Any, Function]:
        def backward(*upstream: tf.Tensor, variables: Sequence[tf.Variable] = ()) -> Any:
            delayed = after(upstream[0], inputs)
            # All are released together. Grappler can lose the order of a variable's reads and
            # writes, and an optimizer would then update a weight before this run has read it.
            gradients = tf.tuple(_gradients(function, delayed, upstream, variables or ()))
            return (gradients[: len(inputs)], gradients[len(inputs) :]) if variables else gradients

        return function(*inputs), backward

    return run(*inputs)


def inlined(kernel: Function, *inputs: tf.Tensor | None, **constants: Any) -> Any:
    """`kernel(*inputs, **constants)` within a larger XLA program, run again going backwards.

    Left to itself, XLA skips the rounding of a result, and stores the float32 that came before.
    """
    forward, backward = _bind(kernel, _given(inputs), tuple(constants.items()))

    def again(tensors: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor]) -> list[Any]:
        pinned = barrier([*tensors, *upstream])
        return backward(pinned[: len(tensors)], pinned[len(tensors) :])

    return _with_gradient(lambda *tensors: barrier([forward(*tensors)])[0], again, inputs)


def fused(kernel: Function, *inputs: tf.Tensor | None, **constants: Any) -> Any:
    """`kernel(*inputs, **constants)`, as one XLA program forwards and one backwards.

    This is for a CPU, where oneDNN's matmuls beat XLA's, and XLA's fused loops beat TensorFlow's
    op-by-op arithmetic. Every layer shares the compiled programs.
    """
    return _with_gradient(*_compile(kernel, _given(inputs), tuple(constants.items())), inputs)


def barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The same tensors. XLA merges and moves nothing across it, and only XLA can run it."""
    pinned = xla.optimization_barrier(*tensors)
    return [tf.ensure_shape(x, own.shape) for x, own in zip(pinned, tensors, strict=True)]


def _given(inputs: Sequence[tf.Tensor | None]) -> tuple[bool, ...]:
    return tuple(x is not None for x in inputs)


def _bind(
    kernel: Function, given: tuple[bool, ...], constants: Constants
) -> tuple[Function, Function]:
    """The kernel and its gradient, as functions of those inputs that are not None."""

    def with_gaps(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
        supply = iter(tensors)
        return [next(supply) if present else None for present in given]

    def forward(*tensors: tf.Tensor) -> Any:
        return kernel(*with_gaps(tensors), **dict(constants))

    def backward(tensors: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor]) -> list[Any]:
        if kernel not in GRADIENTS:
            return _gradients(forward, tensors, upstream)
        found = GRADIENTS[kernel](*upstream, *with_gaps(tensors), **dict(constants), pin=barrier)
        found = [x for x, present in zip(found, given, strict=False) if present]
        return found + [None] * (len(tensors) - len(found))

    return forward, backward


def _with_gradient(
    forward: Function, backward: Function, inputs: Sequence[tf.Tensor | None]
) -> Any:
    @tf.custom_gradient
    def run(*tensors: tf.Tensor) -> tuple[Any, Function]:
        return forward(*tensors), lambda *upstream: backward(tensors, upstream)

    return run(*(x for x in inputs if x is not None))


@functools.cache
def _compile(
    kernel: Function, given: tuple[bool, ...], constants: Constants
) -> tuple[Function, Function]:
    forward, backward = _bind(kernel, given, constants)
    if kernel not in ADD_BIAS or not given[1]:
        return _program(forward), _program(backward)
    first = _program(lambda tensors, upstream: backward(tensors, upstream)[0])

    def in_two_programs(tensors: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor]) -> list[Any]:
        """In one, XLA would work out every term again for the sum."""
        for_x = first(tensors, upstream)
        return [for_x, _bias_gradient(for_x), *[None] * (len(tensors) - 2)]

    return _program(forward), in_two_programs


def _gradients(
    function: Function,
    inputs: Sequence[tf.Tensor],
    upstream: Sequence[tf.Tensor],
    variables: Sequence[tf.Variable] = (),
) -> list[tf.Tensor | None]:
    with tf.GradientTape() as tape:
        tape.watch([x for x in inputs if x.dtype.is_floating])
        outputs = tf.nest.flatten(function(*inputs))
    sources = [x for x in inputs if x.dtype.is_floating] + list(variables)
    found = iter(tape.gradient(outputs, sources, output_gradients=list(upstream)))
    return [next(found) if x.dtype.is_floating else None for x in (*inputs, *variables)]


def after(gradient: tf.Tensor, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`inputs` plus a zero that is not known until `gradient` is.

    Without it a compiler merges the second run with the first, or starts it early, and either way
    keeps its results. The zero is NaN only if the gradient is, and then the update is lost anyway.
    """
    first = tf.reshape(tf.convert_to_tensor(gradient), [-1])[:1]  # a replica's batch may be empty
    zero = tf.where(tf.reduce_any(tf.math.is_nan(first)), float("nan"), 0.0)
    return [
        x + tf.cast(zero, x.dtype) if x is not None and x.dtype.is_floating else x for x in inputs
    ]

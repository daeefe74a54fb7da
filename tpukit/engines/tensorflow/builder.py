"""TensorFlow's programs.

On a TPU an update is one XLA program, and on one GPU several updates are. Several GPUs reduce
between two programs, the passes and AdamW. On a CPU a pass has only the rows and tokens in use,
with oneDNN's matmuls between fused kernels.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tpukit.engines import base, reports
from tpukit.engines.base import Backward, Copies, Passes, Sums, Variables
from tpukit.engines.tensorflow import adamw, compilers, cpu_compiler, feeding, tracing, trimmed
from tpukit.engines.tensorflow.accumulation import accumulate_gradients, add_gradients
from tpukit.models.compiler import Function
from tpukit.models.ops import Tensors
from tpukit.models.spec import ModelSpec
from tpukit.planner.layout import Layout

_NARROWEST_FUSED = 256  # a narrower model would never win back the time to compile its kernels
_ALL_REDUCE_BYTES = 2**26  # unbounded, GPUs would copy all gradients into one more buffer

_function = tracing.function
_xla = functools.partial(_function, jit_compile=True)


class Builder(base.Builder):
    optimizer_kernels: ClassVar = {"adamw": adamw.adamw, "squares": adamw.squares}

    def __init__(
        self, strategy: tf.distribute.Strategy, kind: str, spec: ModelSpec, layout: Layout
    ) -> None:
        self._strategy, self._kind, self._trimmed = strategy, kind, layout.trimmed
        self._on_one_gpu = kind == "gpu" and strategy.num_replicas_in_sync == 1
        if layout.trimmed:
            self.compiler = compilers.OpByOp()
        elif kind != "cpu":
            self.compiler = compilers.WithinXla()
        elif spec.hidden_size >= _NARROWEST_FUSED and not layout.brief and cpu_compiler.works():
            self.compiler = compilers.ByKernel(compact=layout.packing)
        else:
            self.compiler = compilers.OpByOp(compact=layout.packing)

    def updates(
        self, update: Callable[[Any], Tensors], variables: Variables
    ) -> Callable[[Iterator[Any], int], dict[str, float]]:
        graph = self.graph(update)

        def run(iterator: Iterator[Any], number: int) -> dict[str, float]:
            return {name: float(x) for name, x in graph(iterator, tf.constant(number)).items()}

        return run

    def graph(self, update: Callable[[Any], Tensors]) -> Any:
        """`graph(iterator, n)` makes n updates. A CPU takes only n = 1."""
        strategy = self._strategy

        def on_replicas(function: Callable[..., Tensors], *arguments: Any) -> Tensors:
            return strategy.experimental_local_results(strategy.run(function, arguments))[0]

        def one_by_one(iterator: Iterator[Tensors], updates: tf.Tensor) -> Tensors:
            one = _function(update) if self._kind == "tpu" else update
            if self._kind == "cpu":
                return on_replicas(one, next(iterator))
            return _repeat(lambda _: on_replicas(one, next(iterator)), updates)

        def in_groups(iterator: Any, updates: tf.Tensor) -> Tensors:
            size = feeding.group_size(iterator.element_spec)

            def group(index: tf.Tensor) -> Tensors:
                number = tf.minimum(updates - index * size, size)
                return on_replicas(grouped(update), feeding.stack(iterator, number, size), number)

            return _repeat(group, (updates + size - 1) // size)

        return _function(in_groups if self._on_one_gpu else one_by_one)

    def on_replicas(
        self, function: Callable[[Tensors], Tensors], variables: Sequence[Any]
    ) -> Callable[[Any], dict[str, np.ndarray]]:
        graph = self.forward_graph(function)
        graph = trimmed.for_any_shape(graph) if self._trimmed else graph
        return lambda packed: {k: gather(self._strategy, x) for k, x in graph(packed).items()}

    def forward_graph(self, function: Callable[[Tensors], Tensors]) -> Any:
        on_replica = _xla(function) if self._kind == "gpu" and not self._trimmed else function

        def infer(packed: Tensors) -> Tensors:  # a TPU cannot name its program after a lambda
            return self._strategy.run(on_replica, (packed,))

        return _function(infer)

    def summed(
        self, function: Callable[[Tensors, tf.Tensor], Sums], packed: Any, weights: Sequence[Any]
    ) -> Sums:
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group, tf.int64)
        sums, totals = function(packed, replica)
        if context.num_replicas_in_sync == 1:
            return sums, totals
        options = tf.distribute.experimental.CommunicationOptions(_ALL_REDUCE_BYTES)
        flat = [tf.reshape(x, [-1]) for x in totals.values()]
        *sums, joined = context.all_reduce("SUM", [*sums, tf.concat(flat, 0)], options)
        parts = zip(totals, tf.split(joined, [tf.size(x) for x in flat]), strict=True)
        return sums, {name: tf.reshape(x, tf.shape(totals[name])) for name, x in parts}

    def compiled(self, function: Function) -> Function:
        """XLA does not run the all-reduce of GPUs, so each side of that is a program."""
        return _xla(function) if self._kind == "gpu" and not self._on_one_gpu else function

    def accumulate(self, stages: Sequence[Passes], weights: Sequence[Any], zeros: Tensors) -> Sums:
        first, *others = stages
        sums, totals = accumulate_gradients(*first, weights, zeros)
        for stage in others:
            sums, totals = add_gradients(*stage, sums, totals)
        return sums, totals

    def pullback(
        self,
        function: Callable[[Copies], tuple[tf.Tensor, Tensors]],
        weights: Sequence[Any],
        copies: Copies,
    ) -> tuple[tf.Tensor, Tensors, Backward]:
        sources = [copies.get(id(weight), weight.value) for weight in weights]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            result, totals = function(copies)
        return result, totals, lambda upstream: tape.gradient(result, sources, upstream)

    def gradient(
        self, function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x)
        return result, tf.ensure_shape(tf.convert_to_tensor(tape.gradient(result, x)), x.shape)

    def repeat(
        self, advance: Callable[[tf.Tensor, Any], Any], times: tf.Tensor | int, state: Any
    ) -> Any:
        if isinstance(times, int) and times == 1:
            return advance(tf.constant(0), state)
        return tf.while_loop(
            lambda index, _: index < times,
            lambda index, state: (index + 1, advance(index, state)),
            (0, state),
            parallel_iterations=1,
        )[1]

    def across(self, x: tf.Tensor) -> tf.Tensor:
        context = tf.distribute.get_replica_context()
        return x if context.num_replicas_in_sync == 1 else context.all_reduce("SUM", x)

    def in_use(self, rows: Tensors, number: tf.Tensor) -> Tensors:
        if self._kind != "cpu":
            return rows
        return {name: x[: tf.maximum(number, 1)] for name, x in rows.items()}


def grouped(update: Callable[[Any], Tensors]) -> Any:
    """One XLA program that makes the first `number` of some stacked updates."""

    def updates(stacked: Tensors, number: tf.Tensor) -> Tensors:
        return _repeat(lambda i: update({k: tf.gather(x, i) for k, x in stacked.items()}), number)

    return _xla(updates)


def gather(strategy: tf.distribute.Strategy, per_replica: Any) -> np.ndarray:
    """The replicas' arrays, joined along their first dimension."""
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return strategy.gather(per_replica, axis=0).numpy()
    return np.concatenate(strategy.experimental_local_results(per_replica))


def _repeat(advance: Callable[[tf.Tensor], Tensors], times: tf.Tensor) -> Tensors:
    """Sums up the reports of `advance(0)`, `advance(1)`, ..., and stops at one that diverged."""
    return tf.while_loop(
        lambda done, report: (done < times) & (report["diverged"] == 0),
        lambda done, report: (done + 1, reports.merged(report, advance(done))),
        (0, reports.blank()),
        parallel_iterations=1,
    )[1]

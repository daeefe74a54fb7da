"""The compiled steps: an update over packed rows, and a forward pass for evaluation.

On a TPU an update is one XLA program, and on one GPU several updates are. Several GPUs reduce
between two programs, the passes and AdamW. On a CPU a pass has only the rows and tokens in use,
with oneDNN's matmuls between fused kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tpukit.data import pipeline
from tpukit.data.pipeline import Tensors
from tpukit.devices import cpu_compiler
from tpukit.devices.runtime import Runtime
from tpukit.models import noise
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.places import compact_size
from tpukit.models.spec import SPAN
from tpukit.planner.layout import Layout, Stage
from tpukit.tasks.base import Task
from tpukit.training.accumulation import Gradient, accumulate_gradients, add_gradients
from tpukit.training.optimizer import AdamW

_TOTALS = ("loss", "weight", "examples", "tokens", "computed_tokens")
_LATEST = ("learning_rate", "grad_norm")
_NARROWEST_FUSED = 256  # a narrower model would never win back the time to compile its kernels
_ALL_REDUCE_BYTES = 2**26  # unbounded, GPUs would copy all gradients into one more buffer

_function = functools.partial(tf.function, autograph=False)


@dataclasses.dataclass(frozen=True)
class Step:
    runtime: Runtime
    network: Network
    task: Task
    layout: Layout

    @property
    def kind(self) -> str:
        return self.runtime.accelerator.kind

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _function(function, jit_compile=True) if self.kind == "gpu" else function

    def forward(self, rows: Tensors, mode: Mode, emphasis: Any = 1.0) -> tuple[tf.Tensor, Tensors]:
        """The logits, and sums over these rows. The loss is a sum, so passes simply add up."""
        compact = self.kind == "cpu" and self.layout.packing
        inputs = {name: x for name, x in rows.items() if name != "labels"}
        if self.task.head == SPAN:  # it scores every token, so the slots are the row itself
            del inputs["picks"]
        mode = dataclasses.replace(mode, compiled=self._compiled_parts, compact=compact)
        logits = self.network(inputs, mode=mode)
        losses, weights = self.task.loss(logits, rows)
        weights *= emphasis * tf.cast(rows["slot_examples"] > 0, tf.float32)
        real = tf.cast(rows["example_ids"] > 0, tf.float32)
        return logits, {
            "loss": tf.reduce_sum(losses * weights),
            "weight": tf.reduce_sum(weights),
            "examples": tf.reduce_sum(real * tf.cast(rows["position_ids"] == 0, tf.float32)),
            "tokens": tf.reduce_sum(real),
            "computed_tokens": tf.cast(
                compact_size(real) if compact else tf.size(real), tf.float32
            ),
        }

    @property
    def _compiled_parts(self) -> str:
        if self.kind != "cpu":
            return "pass"
        wide = self.network.spec.hidden_size >= _NARROWEST_FUSED
        return "kernels" if wide and cpu_compiler.works() else "nothing"


@dataclasses.dataclass(frozen=True)
class TrainStep(Step):
    optimizer: AdamW
    seed: int

    @functools.cached_property
    def run(self) -> Any:
        """`run(iterator, n)` makes n updates and sums up on them. A CPU takes only n = 1."""
        strategy = self.runtime.strategy

        def on_replicas(function: Callable[..., Tensors], *arguments: Any) -> Tensors:
            return strategy.experimental_local_results(strategy.run(function, arguments))[0]

        def one_by_one(iterator: Iterator[Tensors], updates: tf.Tensor) -> Tensors:
            update = _function(self.update) if self.kind == "tpu" else self.update
            if self.kind == "cpu":
                return on_replicas(update, next(iterator))
            return _repeat(lambda _: on_replicas(update, next(iterator)), updates)

        def in_groups(iterator: Any, updates: tf.Tensor) -> Tensors:
            size = pipeline.group_size(iterator.element_spec)

            def group(index: tf.Tensor) -> Tensors:
                number = tf.minimum(updates - index * size, size)
                stacked = pipeline.stack(iterator, number, size)
                return on_replicas(self.compiled(self.updates), stacked, number)

            return _repeat(group, (updates + size - 1) // size)

        return _function(in_groups if self._on_one_gpu else one_by_one)

    def updates(self, stacked: Tensors, number: tf.Tensor) -> Tensors:
        """The first `number` stacked updates, as it takes milliseconds to start a GPU program."""
        return _repeat(lambda i: self.update(_take(stacked, i)), number)

    def update(self, packed: Tensors) -> Tensors:
        """One replica's part in one update."""
        sums, totals = self.reduced_gradients(packed)
        apply = self._program(self.optimizer.apply)
        return {**totals, **apply(sums, totals["loss"], totals["weight"])}

    def reduced_gradients(self, packed: Tensors) -> tuple[list[tf.Tensor], Tensors]:
        """The gradient of the summed loss, and the totals, over all replicas."""
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group, tf.int64)
        seed = tf.stack([self.optimizer.iterations, replica])
        sums, totals = self._program(self._gradient_sums)(packed, seed, self.optimizer.loss_scale)
        if context.num_replicas_in_sync == 1:
            return sums, totals
        options = tf.distribute.experimental.CommunicationOptions(_ALL_REDUCE_BYTES)
        *sums, stacked = context.all_reduce(
            "SUM", [*sums, tf.stack([totals[k] for k in _TOTALS])], options
        )
        return sums, dict(zip(_TOTALS, tf.unstack(stacked), strict=True))

    @property
    def _on_one_gpu(self) -> bool:
        return self.kind == "gpu" and self.runtime.strategy.num_replicas_in_sync == 1

    def _program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A part of the update on either side of the GPUs' all-reduce, which XLA does not run."""
        return function if self._on_one_gpu else self.compiled(function)

    def _gradient_sums(
        self, packed: Tensors, seed: tf.Tensor, scale: tf.Tensor
    ) -> tuple[list[tf.Tensor], Tensors]:
        layout, weights = self.layout, list(self.optimizer.weights.values())
        copies = self._copies()
        sources = [copies.get(id(weight), weight.value) for weight in weights]

        def one_pass(stage: Stage, index: tf.Tensor) -> tuple[list[Gradient], Tensors]:
            start = stage.start + index * stage.size
            rows = _take(_in_passes(packed, stage), index)
            if self.kind == "cpu":  # inference has too few short passes to repay their kernels
                rows = {
                    name: x[: tf.maximum(packed["rows"] - start, 1)] for name, x in rows.items()
                }
            own_seed = noise.seed_of(self.seed, seed[0], seed[1], start)
            mode = Mode(own_seed, layout.recompute, copies=copies)
            with tf.GradientTape() as tape:
                tape.watch(sources)
                _, totals = self.forward(rows, mode, self.task.emphasis(rows))
            return tape.gradient(totals["loss"], sources, output_gradients=scale), totals

        def reached(stage: Stage) -> tf.Tensor:
            left = packed["rows"] - stage.start
            return tf.minimum((left + stage.size - 1) // stage.size, stage.passes)

        first, *others = layout.stages
        sums, totals = accumulate_gradients(
            functools.partial(one_pass, first),
            1 if first.passes == 1 else reached(first),
            weights,
            dict.fromkeys(_TOTALS, 0.0),
        )
        for stage in others:
            more = functools.partial(one_pass, stage)
            sums, totals = add_gradients(more, reached(stage), sums, totals)
        return sums, totals

    def _copies(self) -> dict[int, tf.Tensor]:
        if not self.layout.casts_once:
            return {}
        matrices = (each for block in self.network.encoder.blocks for each in block.matrices())
        return {id(each): tf.cast(each.value, self.layout.precision) for each in matrices}


@dataclasses.dataclass(frozen=True)
class InferenceStep(Step):
    @functools.cached_property
    def run(self) -> Any:
        """`run(packed)` makes one pass on each replica."""
        on_replica = self.compiled(self._infer)

        def infer(packed: Tensors) -> Tensors:  # a TPU cannot name its program after a lambda
            return self.runtime.strategy.run(on_replica, (packed,))

        return _function(infer)

    def _infer(self, packed: Tensors) -> Tensors:
        rows = {name: x for name, x in packed.items() if x.shape.rank > 1}
        logits, totals = self.forward(rows, Mode())
        return {
            "outputs": self.task.output(logits, rows),
            "slot_examples": rows["slot_examples"],
            "first": tf.reshape(packed["first"], [1]),
            "totals": tf.stack([totals["loss"], totals["weight"]])[None],
        }


def _in_passes(packed: Tensors, stage: Stage) -> Tensors:
    """The stage's rows, as [passes, rows of a pass, ...]."""
    return {
        name: tf.reshape(x[stage.start : stage.end], [stage.passes, stage.size, *x.shape[1:]])
        for name, x in packed.items()
        if x.shape.rank > 1
    }


def _take(stacked: Tensors, index: tf.Tensor) -> Tensors:
    return {name: tf.gather(x, index) for name, x in stacked.items()}


def _repeat(advance: Callable[[tf.Tensor], Tensors], times: tf.Tensor) -> Tensors:
    """Sums up the reports of `advance(0)`, `advance(1)`, ..., and stops at one that diverged."""

    def body(done: tf.Tensor, report: Tensors) -> tuple[tf.Tensor, Tensors]:
        latest = advance(done).items()
        return done + 1, {k: x if k in _LATEST else x + report[k] for k, x in latest}

    return tf.while_loop(
        lambda done, report: (done < times) & (report["diverged"] == 0),
        body,
        (0, dict.fromkeys((*_TOTALS, *_LATEST, "skipped", "diverged"), 0.0)),
        parallel_iterations=1,
    )[1]

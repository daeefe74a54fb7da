"""The compiled steps: an update over packed rows, and a forward pass for evaluation.

On a TPU an update is one XLA program. On a GPU the passes are, and the all-reduce stays outside. On
a CPU a pass has only the rows and tokens in use, with oneDNN's matmuls between fused kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tpukit.devices import cpu_compiler
from tpukit.devices.runtime import Runtime
from tpukit.models.layers import Mode
from tpukit.models.network import Network
from tpukit.models.places import compact_size
from tpukit.models.spec import SPAN
from tpukit.planner.layout import Layout
from tpukit.tasks.base import Task
from tpukit.training.accumulation import accumulate_gradients
from tpukit.training.optimizer import AdamW

Tensors = dict[str, tf.Tensor]

_TOTALS = ("loss", "weight", "examples", "tokens", "computed_tokens")
_LATEST = ("learning_rate", "grad_norm")
_NARROWEST_FUSED = 256  # a narrower model would never win back the time to compile its kernels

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
        wide = self.network.spec.hidden_size >= _NARROWEST_FUSED
        fuse = self.kind == "cpu" and wide and cpu_compiler.start()
        compact = self.kind == "cpu" and self.layout.packing
        inputs = {name: x for name, x in rows.items() if name != "labels"}
        if self.task.head == SPAN:  # it scores every token, so the slots are the row itself
            del inputs["picks"]
        logits = self.network(inputs, mode=dataclasses.replace(mode, fuse=fuse, compact=compact))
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

    def micro_batch(self, packed: Tensors, index: tf.Tensor | int) -> Tensors:
        size = self.layout.micro_batch_size
        return {
            name: tf.gather(tf.reshape(x, [-1, size, *x.shape[1:]]), index)
            for name, x in packed.items()
            if x.shape.rank > 1
        }


@dataclasses.dataclass(frozen=True)
class TrainStep(Step):
    optimizer: AdamW
    seed: int

    @functools.cached_property
    def run(self) -> Any:
        """`run(iterator, n)` makes n updates and sums up on them. Only a TPU takes n above 1."""
        strategy, on_tpu = self.runtime.strategy, self.kind == "tpu"
        update = _function(self.update) if on_tpu else self.update

        def once(iterator: Iterator[Tensors], updates: tf.Tensor) -> Tensors:
            latest = strategy.run(update, (next(iterator),))
            return strategy.experimental_local_results(latest)[0]

        def several(iterator: Iterator[Tensors], updates: tf.Tensor) -> Tensors:
            def body(done: tf.Tensor, report: Tensors) -> tuple[tf.Tensor, Tensors]:
                latest = once(iterator, updates).items()
                return done + 1, {k: x if k in _LATEST else x + report[k] for k, x in latest}

            zeros = dict.fromkeys((*_TOTALS, *_LATEST, "skipped", "diverged"), 0.0)
            return tf.while_loop(
                lambda done, report: (done < updates) & (report["diverged"] == 0),
                body,
                (0, zeros),
                parallel_iterations=1,
            )[1]

        return _function(several if on_tpu else once)

    def update(self, packed: Tensors) -> Tensors:
        """One replica's part in one update."""
        sums, totals = self.reduced_gradients(packed)
        return {**totals, **self.optimizer.apply(sums, totals["loss"], totals["weight"])}

    def reduced_gradients(self, packed: Tensors) -> tuple[list[tf.Tensor], Tensors]:
        """The gradient of the summed loss, and the totals, over all replicas."""
        context = tf.distribute.get_replica_context()
        fold = functools.partial(tf.random.experimental.stateless_fold_in, alg="philox")
        seed = tf.stack([tf.constant(self.seed, tf.int64), self.optimizer.iterations])
        seed = fold(seed, tf.cast(context.replica_id_in_sync_group, tf.int64))
        sums, totals = self.compiled(self._gradient_sums)(packed, seed, self.optimizer.loss_scale)
        if context.num_replicas_in_sync == 1:
            return sums, totals
        *sums, stacked = context.all_reduce("SUM", [*sums, tf.stack([totals[k] for k in _TOTALS])])
        return sums, dict(zip(_TOTALS, tf.unstack(stacked), strict=True))

    def _gradient_sums(
        self, packed: Tensors, seed: tf.Tensor, scale: tf.Tensor
    ) -> tuple[list[tf.Tensor], Tensors]:
        layout = self.layout
        variables = [weight.value for weight in self.optimizer.weights.values()]

        def one_pass(index: tf.Tensor) -> tuple[list[tf.Tensor], Tensors]:
            own_seed = seed + tf.stack([tf.cast(index, tf.int64), 0])
            rows = self.micro_batch(packed, index)
            if self.kind == "cpu":  # inference has too few short passes to repay their kernels
                used = tf.maximum(packed["rows"] - index * layout.micro_batch_size, 1)
                rows = {name: x[:used] for name, x in rows.items()}
            mode = Mode(own_seed, layout.recompute)
            with tf.GradientTape() as tape:
                _, totals = self.forward(rows, mode, self.task.emphasis(rows))
            return tape.gradient(totals["loss"], variables, output_gradients=scale), totals

        size = layout.micro_batch_size
        passes = 1 if layout.max_passes == 1 else (packed["rows"] + size - 1) // size
        return accumulate_gradients(one_pass, passes, variables, dict.fromkeys(_TOTALS, 0.0))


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
        rows = self.micro_batch(packed, 0)
        logits, totals = self.forward(rows, Mode())
        return {
            "outputs": self.task.output(logits, rows),
            "slot_examples": rows["slot_examples"],
            "first": tf.reshape(packed["first"], [1]),
            "totals": tf.stack([totals["loss"], totals["weight"]])[None],
        }

"""The two steps, as any engine runs them: an update, and a forward pass for evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import ops

from tpukit.config import Maths
from tpukit.engines.base import Builder, Engine, Sums, Variables
from tpukit.models.architecture import Architecture
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.ops import Tensor, Tensors
from tpukit.planner.layout import Layout
from tpukit.training import objectives
from tpukit.training.optimizer import AdamW
from tpukit.training.passes import Passes, forward


def assemble(
    engine: Engine, architecture: Architecture, precision: str, maths: Maths, total_steps: int
) -> tuple[Network, AdamW]:
    """A network of zeros and its optimizer, on the engine's devices."""
    with engine.scope():
        network = Network(architecture, precision)
        optimizer = AdamW(network.trained_weights(), maths, total_steps, precision == "float16")
    network.optimizer, network.engine = optimizer, engine  # where callbacks look for them
    return network, optimizer


@dataclasses.dataclass(frozen=True)
class Step:
    engine: Engine
    network: Network
    layout: Layout

    @functools.cached_property
    def builder(self) -> Builder:
        return self.engine.builder(self.network.spec, self.layout)


@dataclasses.dataclass(frozen=True)
class TrainStep(Step):
    optimizer: AdamW

    @functools.cached_property
    def run(self) -> Callable[[Iterator[Any], int], dict[str, float]]:
        """`run(iterator, n)` makes n updates and sums up on them. A CPU takes only n = 1."""
        return self.builder.updates(self.update, self.variables)

    @property
    def variables(self) -> Variables:
        optimizer, weights = self.optimizer, self.network.named_weights().values()
        return Variables(
            changed=[*optimizer.weights.values(), *optimizer.state().values()],
            fixed=[*(x for x in weights if not x.trainable), *optimizer.settings().values()],
            sharded=list(optimizer.moments().values()),
        )

    def update(self, packed: Any) -> Tensors:
        sums, totals = self.reduced_gradients(packed)
        apply = functools.partial(self.optimizer.apply, **self.builder.optimizer_kernels)
        return {**totals, **self.builder.compiled(apply)(sums, totals["loss"], totals["weight"])}

    def reduced_gradients(self, packed: Any) -> Sums:
        """The gradient of the summed loss, and the totals, over all replicas."""
        optimizer, compares = self.optimizer, self.network.architecture.head.batch_loss
        objective = objectives.gathered_loss if compares else objectives.summed_loss

        def on_replica(own: Tensors, replica: Tensor) -> Sums:
            place = *map(ops.convert_to_tensor, (optimizer.seed, optimizer.iterations)), replica
            scale = optimizer.loss_scale
            return objective(Passes(self.builder, self.network, self.layout, own, place, scale))

        return self.builder.summed(on_replica, packed, list(optimizer.weights.values()))


@dataclasses.dataclass(frozen=True)
class InferenceStep(Step):
    output: Callable[[Tensor, Tensors], Tensor]  # what of the logits goes back to the host

    @functools.cached_property
    def run(self) -> Callable[[Any], dict[str, np.ndarray]]:
        """`run(packed)` makes one pass on each replica."""
        return self.builder.on_replicas(self.infer, self.network.weights)

    def infer(self, packed: Tensors) -> Tensors:
        rows = {name: x for name, x in packed.items() if len(x.shape) > 1}
        logits, totals = forward(self.network, rows, Mode(self.builder.compiler))
        return {
            "outputs": self.output(logits, rows),
            "slot_examples": rows["slot_examples"],
            "slot_owners": rows.get("slot_owners", rows["slot_examples"]),
            "first": ops.reshape(packed["first"], (1,)),
            "totals": ops.stack([totals["loss"], totals["weight"]])[None],
        }

"""An architecture's weights as a Keras model, and the pass through them.

A .keras file finds a weight by these attributes, by the class name `Block`, and by its place among
its layer's weights, so none of those may change.
"""

import dataclasses
import functools
from typing import Any

import keras

from tpukit.models import shapes
from tpukit.models.architecture import Architecture
from tpukit.models.families.passing import Pass
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors

_ATTRIBUTES = {"tagger": "linear", "span": "linear"}  # where they are not the layers' names


class Holder(keras.layers.Layer):
    """A layer whose float32 weights exist from the start, and which Keras never casts."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        self.built = True


class Weights(Holder):
    def __init__(self, name: str, weights: shapes.Shapes) -> None:
        super().__init__(name)
        for own, shape in weights.items():
            options = {"initializer": "zeros", "autocast": False, "aggregation": "none"}
            setattr(self, own, self.add_weight(shape=shape, name=own, **options))


class Part(Holder):
    def __init__(self, name: str, layers: shapes.Layers) -> None:
        super().__init__(name)
        for own, weights in layers.items():
            setattr(self, _ATTRIBUTES.get(own, own), Weights(own, weights))


class Block(Part):
    pass


class Encoder(Holder):
    def __init__(self, parts: dict[str, shapes.Layers]) -> None:
        super().__init__("encoder")
        self.embeddings: Any = Part("embeddings", parts["embeddings"])
        self.blocks = [Block(name, own) for name, own in parts.items() if name.startswith("block_")]


class Network(keras.Model):
    """Maps packed rows to float32 logits of shape [rows, slots, outputs]."""

    def __init__(self, architecture: Architecture, precision: str) -> None:
        super().__init__(name="network", dtype="float32", autocast=False)
        self.architecture, self.spec, self.precision = architecture, architecture.spec, precision
        self.encoder = Encoder(architecture.parts)
        self.head = Part("head", architecture.parts["head"])
        self.built = True
        for name, weight in self.named_weights().items():
            if name not in architecture.trained:
                weight.trainable = False

    def call(self, rows: Tensors, mode: Mode) -> Tensor:
        mode = mode.drawn_for(rows["input_ids"], self.spec)
        head = self.architecture.head
        if not head.pools:
            return self.logits(self.encode(rows, mode), mode)
        tokens = {name: x for name, x in rows.items() if name != "picks"}
        return self.logits(head.pooled(self.encode(tokens, mode), rows), mode)

    def encode(self, rows: Tensors, mode: Mode) -> Tensor:
        """Hidden states at the positions in `rows["picks"]`, or without that, at all of them."""
        family, blocks = self.spec.family, self.encoder.blocks
        askers = mode.places(rows["example_ids"])
        now = Pass(self.spec, self.precision, mode, askers, self.encoder.embeddings)
        now = dataclasses.replace(now, fixed=family.fixed(rows, now))
        x = family.embed(self.encoder.embeddings, rows, now)
        for index, block in enumerate(blocks):
            picks = rows.get("picks") if block is blocks[-1] else None
            if picks is not None:
                askers = mode.places(rows["slot_examples"], slots=True)
            run = functools.partial(family.block, block, index, askers=askers, picks=picks, now=now)
            x = mode.compiler.recomputed(run, x) if mode.recompute == "full" else run(x)
        return askers.spread(x)

    def logits(self, states: Tensor, mode: Mode) -> Tensor:
        return self.architecture.head.logits(self.head, self.encoder.embeddings, states, mode)

    def named_weights(self) -> dict[str, keras.Variable]:
        parts = {x.name: x for x in (self.encoder.embeddings, *self.encoder.blocks, self.head)}
        paths = {name: name.split("/") for name in self.architecture.weights}
        return {
            name: getattr(getattr(parts[part], _ATTRIBUTES.get(layer, layer)), own)
            for name, (part, layer, own) in paths.items()
        }

    def trained_weights(self) -> dict[str, keras.Variable]:
        return {name: weight for name, weight in self.named_weights().items() if weight.trainable}

    def matrices(self) -> list[keras.Variable]:
        """Those of the blocks, which passes may share in the compute dtype."""
        named = self.named_weights().items()
        return [x for name, x in named if name.startswith("block_") and name.endswith("/kernel")]

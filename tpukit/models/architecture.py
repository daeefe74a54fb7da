"""An encoder with a head: the shapes of its weights, and which of them are trained."""

import dataclasses
import functools
from collections import Counter
from typing import NamedTuple

from tpukit.models import shapes
from tpukit.models.attention import Reach, reach
from tpukit.models.heads import Head
from tpukit.models.spec import ModelSpec


class Attending(NamedTuple):
    """The attention of some blocks that are alike, over one row."""

    blocks: int
    queries: float
    reach: Reach


@dataclasses.dataclass(frozen=True)
class Architecture:
    head: Head
    lora_rank: int = 0

    @property
    def spec(self) -> ModelSpec:
        return self.head.spec

    def last_queries(self, length: float, slots: float) -> float:
        """The places of a row for which the last block is computed."""
        return length if self.head.pools else slots

    def attention(self, length: float, slots: float) -> list[Attending]:
        terms, (*kinds, last) = self.bias_terms, self._windows
        found = [
            Attending(blocks, length, reach(length, window, terms is not None))
            for window, blocks in Counter(kinds).items()
        ]
        queries = length if terms else self.last_queries(length, slots)
        window = last if self.head.pools or self.head.reads == "all" else None  # slots have no band
        return [*found, Attending(1, queries, reach(length, window, terms is not None))]

    @functools.cached_property
    def bias_terms(self) -> int | None:
        return self.spec.family.bias_terms(self.spec)

    @functools.cached_property
    def _windows(self) -> list[int | None]:
        return [self.spec.family.window(self.spec, index) for index in range(self.spec.layers)]

    @functools.cached_property
    def parts(self) -> dict[str, shapes.Layers]:
        spec, family = self.spec, self.spec.family
        blocks = (family.block_layers(spec, index, self.lora_rank) for index in range(spec.layers))
        return {
            "embeddings": family.embedding_layers(spec),
            **{f"block_{index}": layers for index, layers in enumerate(blocks)},
            "head": self.head.layers(),
        }

    @functools.cached_property
    def weights(self) -> shapes.Shapes:
        """By the names that checkpoints use, such as "block_0/qkv/kernel"."""
        return {
            f"{part}/{layer}/{name}": shape
            for part, layers in self.parts.items()
            for layer, weights in layers.items()
            for name, shape in weights.items()
        }

    @functools.cached_property
    def trained(self) -> shapes.Shapes:
        return {
            name: shape
            for name, shape in self.weights.items()
            if not self.lora_rank or shapes.is_adapter(name) or name.startswith("head/")
        }

    @functools.cached_property
    def parameters(self) -> int:
        return shapes.size(self.weights.values())

    @functools.cached_property
    def trained_parameters(self) -> int:
        return shapes.size(self.trained.values())

    @functools.cached_property
    def adapter_parameters(self) -> int:
        return shapes.size(x for name, x in self.weights.items() if shapes.is_adapter(name))

    @functools.cached_property
    def embedding_parameters(self) -> int:
        return shapes.size(x for name, x in self.weights.items() if name.startswith("embeddings/"))

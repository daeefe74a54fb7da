"""What a family of encoders must say. Nothing here or in a family's file imports a framework.

An encoder works on packed rows. A row holds several examples end to end: `example_ids` tells them
apart (0 is padding), a token attends only within its own, and `position_ids` restart with each.
Plain padded input is the case of one example to a row. A head reads a few positions of each row,
its slots: `picks` holds the positions, and `slot_examples` the examples that they belong to.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tpukit.models.compiler import Places
from tpukit.models.families.passing import Pass
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.shapes import Layers

if TYPE_CHECKING:
    from tpukit.models.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one block takes for one token, attention's scores aside, as counts of numbers."""

    query_weights: int  # that it is multiplied by, unless this is the last block and it is no slot
    key_weights: int  # that it is multiplied by in any case
    kept: int  # for the backward pass
    carried: int  # from one block to the next
    gradients: int  # that the backward pass holds at once
    swept_forwards: int  # read or written outside the dense layers' matmuls
    swept_backwards: int


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC):
    """Our names are on the left of each map, and those in Hugging Face's files on the right.

    A module of theirs has `.weight` and, unless it is an embedding, `.bias`. Several of them may be
    joined into one layer of ours.
    """

    architecture: str  # the start of transformers' class names
    prefix: str  # under which a model with a head keeps its encoder
    config: Mapping[str, tuple[str | None, Any]]  # our field -> (their key, its default)
    encoder: Mapping[str, tuple[str, ...]]
    heads: Mapping[str, str]
    requires: Mapping[str, Any]  # their key -> the only value that is supported, if it is set
    masked_lm_requires: Mapping[str, Any] = dataclasses.field(
        default_factory=lambda: {"tie_word_embeddings": True}
    )
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of this family alone
    positions_follow_padding: bool = False  # positions start at pad_token_id + 1
    transforms_always: bool = False  # every head starts as a language model's does, with no pooler

    def check(self, spec: ModelSpec) -> None:
        """Refuses a config whose maths this file does not have."""
        spec.require({"is_causal": False, **self.requires})

    def exported_config(self, spec: ModelSpec) -> dict[str, Any]:
        """What config.json needs besides, for every version of transformers to read it alike."""
        return {}

    def without_repeats(self, config: dict[str, Any]) -> dict[str, Any]:
        """The same model, with each setting under one key, so that it can be changed."""
        return config

    def initial_deviation(self, spec: ModelSpec, layer: str) -> float:
        return spec.initializer_range

    def window(self, spec: ModelSpec, index: int) -> int | None:
        """How far from its own place a token sees in this block."""
        return None

    def bias_terms(self, spec: ModelSpec) -> int | None:
        """None if attention has no bias. Else how many matmuls by all distances make it."""
        return None

    def fixed(self, rows: Tensors, now: Pass) -> Any:
        """What is worked out once for all the blocks. No gradient may flow through it."""
        return None

    @abc.abstractmethod
    def embedding_layers(self, spec: ModelSpec) -> Layers: ...

    @abc.abstractmethod
    def block_layers(self, spec: ModelSpec, index: int, lora_rank: int) -> Layers: ...

    @abc.abstractmethod
    def embed(self, own: Any, rows: Tensors, now: Pass) -> Tensor:
        """The first block's input. `own` has the layers of `embedding_layers` as attributes."""

    @abc.abstractmethod
    def block(
        self, own: Any, index: int, x: Tensor, askers: Places, picks: Tensor | None, now: Pass
    ) -> Tensor:
        """The outputs at `askers`: the tokens themselves, or the slots that have these `picks`."""

    @abc.abstractmethod
    def cost(self, width: int, inner: int, attended: int, wide: int) -> Cost:
        """For these widths of the model, its MLP and its heads together, which a device may pad.

        A float32 counts as `wide` numbers.
        """

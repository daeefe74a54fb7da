"""One of Keras's padded batches on the host, and what a step is given in its place."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tpukit.data import packing
from tpukit.models.heads import Head
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import IGNORED
from tpukit.planner.layout import Layout


class Packed(NamedTuple):
    """Attributes:
    rows: Those of `packing.pack`. A slot's label is its line in a table of the batch's outputs,
        which has a first line for the empty slots, and then one for each element of `real`.
    real: [examples, places], 0 in the padding. A head that reads the first token has one place.
    """

    rows: Tensors
    real: Tensor
    y: Any
    weight: Any


@dataclasses.dataclass(frozen=True)
class Padded:
    head: Head
    ids: np.ndarray
    mask: np.ndarray
    types: np.ndarray
    y: Any
    weight: Any

    @functools.cached_property
    def tokens(self) -> np.ndarray:
        """Where they are. An example that is all padding gets one, so that it has a place."""
        tokens = self.mask > 0
        tokens[:, 0] |= ~tokens.any(axis=1)
        return tokens

    @functools.cached_property
    def scored(self) -> np.ndarray:
        """The tokens that the head is computed for."""
        if self.head.reads == "first":
            return self.tokens & (self.tokens.cumsum(axis=1) == 1)
        if self.head.reads == "all":
            return self.tokens
        return (self.mask > 0) & (self.y != IGNORED if self.head.scores_words else True)

    @property
    def keeps_positions(self) -> bool:
        """Packing counts them from an example's first token, and BERT from its padding's."""
        return self.head.spec.family.positions_follow_padding or bool(self.tokens[:, 0].all())

    def widened(self, width: int) -> "Padded":
        """With more padding, if it is narrower. Labels and weights by the token are padded too."""

        def pad(x: Any, value: int = 0) -> Any:
            if not isinstance(x, np.ndarray) or x.shape != self.ids.shape:
                return x
            return np.pad(x, ((0, 0), (0, max(width - x.shape[1], 0))), constant_values=value)

        tokens = pad(self.ids), pad(self.mask), pad(self.types)
        return Padded(self.head, *tokens, pad(self.y, IGNORED), pad(self.weight))

    def packed(self, layout: Layout) -> Packed:
        tokens, scored = self.tokens, self.scored
        examples, columns = np.nonzero(scored)
        if self.head.reads == "first":
            real, lines = np.ones_like(self.mask[:, :1]), examples
        else:
            real, lines = self.mask, examples * tokens.shape[1] + columns
        positions = tokens.cumsum(axis=1)[scored] - 1
        parts = self.ids[tokens], self.types[tokens], tokens.sum(1), positions, scored.sum(1)
        rows = _packer(layout)(*(x.astype(np.int32) for x in (*parts, lines + 1)))
        return Packed(tf.nest.map_structure(np.asarray, rows), real, self.y, self.weight)


@functools.lru_cache(16)
def _packer(layout: Layout) -> Callable[..., Tensors]:
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)] * 6, autograph=False)
    def pack(ids: Any, types: Any, lengths: Any, positions: Any, scored: Any, lines: Any) -> Any:
        ragged = functools.partial(tf.RaggedTensor.from_row_lengths, validate=False)
        with tf.device("CPU:0"):
            parts = ragged(ids, lengths), ragged(types, lengths), ragged(positions, scored)
            return packing.pack(packing.Batch(*parts, lines), layout)

    return pack

"""MPNet (Song et al. 2020): RoBERTa, with a learnt bias for each distance between two tokens."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from tpukit.models import ops, shapes
from tpukit.models.families.bert import BERT, Bert, by_pairs
from tpukit.models.families.passing import Pass
from tpukit.models.families.roberta import ROBERTA
from tpukit.models.ops import Tensor

if TYPE_CHECKING:
    from tpukit.models.spec import ModelSpec

# transformers uses these whatever the config says.
_BUCKETS, _EXACT, _FARTHEST = 32, 8, 128


@dataclasses.dataclass(frozen=True)
class MPNet(Bert):
    def embedding_layers(self, spec: ModelSpec) -> shapes.Layers:
        entries = spec.config.get("relative_attention_num_buckets", _BUCKETS)
        return {**super().embedding_layers(spec), "distance": shapes.table(entries, spec.heads)}

    def bias_terms(self, spec: ModelSpec) -> int:
        return 0

    def score_bias(self, picks: Tensor | None, now: Pass) -> Tensor:
        """An example's tokens lie together in its row, so one matrix serves all rows."""
        table = ops.convert_to_tensor(now.embeddings.distance.embeddings)
        length = ops.shape(now.tokens.examples)[1]
        buckets = _buckets(ops.arange(2 * length, dtype="int32") - (length - 1))
        by_distance = ops.einsum("db,bh->hd", ops.one_hot(buckets, table.shape[0]), table)
        bias = by_pairs(by_distance[:, None] + ops.zeros((length, 1)))
        if picks is None:
            return bias[None]
        return ops.einsum("rsq,hqk->rhsk", ops.one_hot(picks, length), bias)


def _buckets(distances: Tensor) -> Tensor:
    """Half are for later keys. Of each half, 8 hold one distance each and the rest ever more."""
    wider = np.ceil(_EXACT * (_FARTHEST / _EXACT) ** (np.arange(_EXACT) / _EXACT) - 1e-6)
    starts = ops.array([*range(1, _EXACT), *wider.astype(int)], "int32")
    passed = ops.sum(ops.cast(ops.abs(distances)[:, None] >= starts, "int32"), axis=-1)
    return passed + _BUCKETS // 2 * ops.cast(distances > 0, "int32")


MPNET = MPNet(
    architecture="MPNet",
    prefix="mpnet",
    config={
        **BERT.config,
        "vocab_size": ("vocab_size", 30527),
        "type_vocab_size": (None, 0),
        "transform_activation": (None, "gelu"),
        **dict.fromkeys(("pooler_input_dropout", "pooler_dropout", "tagger_dropout"), (None, None)),
        "pad_token_id": (None, 1),
    },
    requires=BERT.requires,
    encoder={
        **BERT.encoder,
        "embeddings/distance": ("encoder.relative_attention_bias",),
        "block_{}/qkv": tuple(f"encoder.layer.{{}}.attention.attn.{part}" for part in "qkv"),
        "block_{}/attention_output": ("encoder.layer.{}.attention.attn.o",),
        "block_{}/attention_norm": ("encoder.layer.{}.attention.LayerNorm",),
    },
    heads=ROBERTA.heads,
    positions_follow_padding=True,
)

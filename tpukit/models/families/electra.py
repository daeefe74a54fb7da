"""ELECTRA (Clark et al. 2020): BERT with other heads, whose embeddings may be narrower."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from tpukit.models import kernels, layers, ops, shapes
from tpukit.models.families.bert import BERT, Bert
from tpukit.models.families.passing import Pass
from tpukit.models.families.roberta import ROBERTA
from tpukit.models.ops import Tensor, Tensors

if TYPE_CHECKING:
    from tpukit.models.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Electra(Bert):
    def embedding_layers(self, spec: ModelSpec) -> shapes.Layers:
        own = super().embedding_layers(spec)
        if spec.embedding_size == spec.hidden_size:
            return own
        return {**own, "project": shapes.linear(spec.embedding_size, spec.hidden_size)}

    def embed(self, own: Any, rows: Tensors, now: Pass) -> Tensor:
        x = super().embed(own, rows, now)
        if now.spec.embedding_size == now.spec.hidden_size:
            return x
        x = layers.linear(own.project, x, now.mode)
        return ops.cast(kernels.biased(x, own.project.bias), now.precision)


ELECTRA = Electra(
    architecture="Electra",
    prefix="electra",
    config={
        **BERT.config,
        "embedding_size": ("embedding_size", 128),
        "hidden_size": ("hidden_size", 256),
        "heads": ("num_attention_heads", 4),
        "intermediate_size": ("intermediate_size", 1024),
        "pooler_activation": (None, "gelu"),
        "transform_activation": (None, "gelu"),
        "pooler_input_dropout": ("classifier_dropout", None),
    },
    requires=BERT.requires,
    encoder={**BERT.encoder, "embeddings/project": ("embeddings_project",)},
    heads={
        **ROBERTA.heads,
        "transform": "generator_predictions.dense",
        "norm": "generator_predictions.LayerNorm",
        "decoder": "generator_lm_head",
    },
)

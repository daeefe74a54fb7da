"""BERT (Devlin et al. 2019): learnt positions, and a LayerNorm after each residual sum."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from tpukit.models import kernels, layers, ops, shapes
from tpukit.models.compiler import Places
from tpukit.models.families.base import Cost, Family
from tpukit.models.families.passing import Pass
from tpukit.models.ops import Tensor, Tensors

if TYPE_CHECKING:
    from tpukit.models.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Bert(Family):
    drops_attention_output: bool = True

    def has_positions(self, spec: ModelSpec) -> bool:
        return True

    def embedding_layers(self, spec: ModelSpec) -> shapes.Layers:
        width, types = spec.embedding_size, spec.type_vocab_size
        positions = {"position": shapes.table(spec.max_positions, width)}
        return {
            "word": shapes.table(spec.vocab_size, width),
            **(positions if self.has_positions(spec) else {}),
            **({"token_type": shapes.table(types, width)} if types else {}),
            "norm": shapes.norm(width),
        }

    def block_layers(self, spec: ModelSpec, index: int, lora_rank: int) -> shapes.Layers:
        width, inner = spec.hidden_size, spec.intermediate_size
        return {
            "qkv": shapes.linear(width, 3 * width, lora_rank),
            "attention_output": shapes.linear(width, width, lora_rank),
            "attention_norm": shapes.norm(width),
            "expand": shapes.linear(width, inner, lora_rank),
            "contract": shapes.linear(inner, width, lora_rank),
            "output_norm": shapes.norm(width),
        }

    def embed(self, own: Any, rows: Tensors, now: Pass) -> Tensor:
        spec, tokens = now.spec, now.tokens
        x = layers.lookup(own.word, tokens.squeeze(rows["input_ids"]))
        if self.has_positions(spec):
            length = rows["input_ids"].shape[1] or spec.max_length
            reached = slice(spec.first_position, spec.first_position + length)
            positions = tokens.squeeze(rows["position_ids"])
            x += layers.lookup_by_matmul(own.position, positions, reached, now.precision)
        if spec.type_vocab_size:
            types = tokens.squeeze(rows["token_type_ids"])
            x += layers.lookup_by_matmul(own.token_type, types, slice(None), "float32")
        return now.norm_embeddings(own.norm, x, now.precision)

    def block(
        self, own: Any, index: int, x: Tensor, askers: Places, picks: Tensor | None, now: Pass
    ) -> Tensor:
        spec, mode = now.spec, now.mode
        for_scores, for_attention, for_output = mode.columns(part=index + 1)

        def add(residual: Tensor, x: Tensor, linear: Any, norm: Any, *words: Any) -> Tensor:
            x = layers.linear(linear, x, mode)
            return mode.apply(
                kernels.add_and_norm,
                *(x, linear.bias, residual, norm.gamma, norm.beta, *words),
                epsilon=spec.norm_epsilon,
                rate=spec.dropout,
                parts=mode.compiler.parts,
            )

        asking = now.at(askers, picks, x)
        context = self.attention(own, x, asking, askers, picks, for_scores, now)
        lines = askers.lines if self.drops_attention_output else None
        x = add(asking, context, own.attention_output, own.attention_norm, lines, for_attention)
        inner = layers.linear(own.expand, x, mode)
        inner = mode.apply(kernels.activate, inner, own.expand.bias, name=spec.activation)
        return add(x, inner, own.contract, own.output_norm, askers.lines, for_output)

    def attention(
        self,
        own: Any,
        x: Tensor,
        asking: Tensor,
        askers: Places,
        picks: Tensor | None,
        columns: Tensor | None,
        now: Pass,
    ) -> Tensor:
        """Its result at `askers`, where the tokens' `x` is `asking`."""
        heads = now.heads(own.qkv, x, asking, askers)
        return now.attend(heads, askers, columns, picks, bias=self.score_bias(picks, now))

    def score_bias(self, picks: Tensor | None, now: Pass) -> Tensor | None:
        """What a block adds to its attention's scores."""
        return None

    def cost(self, width: int, inner: int, attended: int, wide: int) -> Cost:
        return Cost(
            query_weights=2 * width * (width + inner),
            key_weights=2 * width * width,
            # Queries, keys, values and their result; both inputs of two LayerNorms; the MLP's
            # middle, before and after its activation.
            kept=4 * attended + 4 * width + 2 * inner,
            carried=width,
            gradients=3 * width + inner,
            swept_forwards=14 * width + 2 * inner,
            swept_backwards=29 * width + 4 * inner,
        )


def by_pairs(x: Tensor) -> Tensor:
    """[..., n, 2n], by the other place less one's own from 1 - n up, to [..., n, n] by place.

    Cut one short of its period, each line starts one place earlier than the last: no gather.
    """
    *outer, length, _ = ops.shape(x)
    lines = ops.reshape(x, (*outer, length * 2 * length))[..., : length * (2 * length - 1)]
    return ops.reshape(lines, (*outer, length, 2 * length - 1))[..., length - 1 :]


def embedding_names(*tables: str) -> dict[str, tuple[str, ...]]:
    names = {f"embeddings/{table}": (f"embeddings.{table}_embeddings",) for table in tables}
    return {**names, "embeddings/norm": ("embeddings.LayerNorm",)}


BERT = Bert(
    architecture="Bert",
    prefix="bert",
    config={
        "vocab_size": ("vocab_size", 30522),
        "hidden_size": ("hidden_size", 768),
        "embedding_size": ("hidden_size", 768),
        "layers": ("num_hidden_layers", 12),
        "heads": ("num_attention_heads", 12),
        "intermediate_size": ("intermediate_size", 3072),
        "max_positions": ("max_position_embeddings", 512),
        "type_vocab_size": ("type_vocab_size", 2),
        "activation": ("hidden_act", "gelu"),
        "transform_activation": ("hidden_act", "gelu"),
        "pooler_activation": (None, "tanh"),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "pooler_input_dropout": (None, 0.0),
        "pooler_dropout": ("classifier_dropout", None),
        "tagger_dropout": ("classifier_dropout", None),
        "span_dropout": (None, 0.0),
        "initializer_range": ("initializer_range", 0.02),
        "pad_token_id": ("pad_token_id", 0),
        "pooling": (None, "cls"),
        **dict.fromkeys(("norm_bias", "transform_bias", "decoder_bias"), (None, True)),
    },
    requires={"position_embedding_type": "absolute", "is_decoder": False},
    encoder={
        **embedding_names("word", "position", "token_type"),
        "block_{}/qkv": tuple(
            f"encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")
        ),
        "block_{}/attention_output": ("encoder.layer.{}.attention.output.dense",),
        "block_{}/attention_norm": ("encoder.layer.{}.attention.output.LayerNorm",),
        "block_{}/expand": ("encoder.layer.{}.intermediate.dense",),
        "block_{}/contract": ("encoder.layer.{}.output.dense",),
        "block_{}/output_norm": ("encoder.layer.{}.output.LayerNorm",),
    },
    heads={
        "pooler": "bert.pooler.dense",
        "classifier": "classifier",
        "tagger": "classifier",
        "span": "qa_outputs",
        "transform": "cls.predictions.transform.dense",
        "norm": "cls.predictions.transform.LayerNorm",
        "decoder": "cls.predictions",
    },
)

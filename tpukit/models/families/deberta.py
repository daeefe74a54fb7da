"""DeBERTa-v2 and v3 (He et al. 2021): BERT's block, where a query and a key each also meet a
learnt vector for the distance between them.

transformers gathers those terms for every pair of tokens, which a TPU does one number at a time.
Here a token meets the vectors of all distances in one matmul, and a reshape lines them up.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.errors import UsageError
from tpukit.models import kernels, layers, ops, shapes
from tpukit.models.compiler import Places
from tpukit.models.families.bert import BERT, Bert, by_pairs
from tpukit.models.families.passing import Pass
from tpukit.models.ops import Tensor

if TYPE_CHECKING:
    from tpukit.models.spec import ModelSpec

_TERMS = {"c2p": "distance_key", "p2c": "distance_query"}  # and the layer that each may have


@dataclasses.dataclass(frozen=True)
class Deberta(Bert):
    def check(self, spec: ModelSpec) -> None:
        super().check(spec)
        width, taps = spec.hidden_size, spec.option("conv_kernel_size")
        implied = {
            "embedding_size": width,
            "pooler_hidden_size": width,
            "attention_head_size": width // spec.heads,
        }
        spec.require(implied)
        if taps > 0 and taps % 2 == 0:
            raise UsageError(f"The model's conv_kernel_size must be odd, not {taps}.")
        if (activation := spec.option("conv_act")) not in kernels.ACTIVATIONS:
            raise UsageError(f"tpukit does not support models with conv_act={activation}.")
        if spec.option("position_buckets") in (1, 2, 3):
            raise UsageError("The model's position_buckets must be 4 or more, or -1 for none.")

    def has_positions(self, spec: ModelSpec) -> bool:
        return spec.option("position_biased_input")

    def embedding_layers(self, spec: ModelSpec) -> shapes.Layers:
        own, width = dict(super().embedding_layers(spec)), spec.hidden_size
        if spec.option("relative_attention"):
            own["distance"] = shapes.table(2 * _span(spec), width)
        if "layer_norm" in _listed(spec, "norm_rel_ebd"):
            own["distance_norm"] = shapes.norm(width)
        return own

    def block_layers(self, spec: ModelSpec, index: int, lora_rank: int) -> shapes.Layers:
        own, width = dict(super().block_layers(spec, index, lora_rank)), spec.hidden_size
        if not spec.option("share_att_key"):
            own.update({_TERMS[x]: shapes.linear(width, width, lora_rank) for x in _terms(spec)})
        if index == 0 and (taps := spec.option("conv_kernel_size")) > 0:
            own["conv"] = {"kernel": (taps, width, width), "bias": (width,)}
            own["conv_norm"] = shapes.norm(width)
        return own

    def bias_terms(self, spec: ModelSpec) -> int | None:
        return len(_terms(spec)) or None

    def block(
        self, own: Any, index: int, x: Tensor, askers: Places, picks: Tensor | None, now: Pass
    ) -> Tensor:
        output, mode = super().block(own, index, x, askers, picks, now), now.mode
        if not hasattr(own, "conv"):
            return output
        mixed = kernels.biased(now.at(askers, picks, _convolved(own.conv, x, now)), own.conv.bias)
        mixed = kernels.dropout(mixed, askers.lines, mode.columns(part=0)[1], now.spec.dropout)
        mixed = mode.apply(kernels.activate, mixed, None, name=now.spec.option("conv_act"))
        total = mixed + kernels.wide(output)
        return layers.norm(own.conv_norm, total, mode, now.spec.norm_epsilon, now.precision)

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
        """The reshape needs a query for every token, so slots are picked from the result."""
        spec, terms = now.spec, _terms(now.spec)
        query, key, value = now.heads(own.qkv, x, x, now.tokens)
        listed = _TERMS.keys() & _listed(spec, "pos_att_type")
        scale = (query.shape[-1] * (1 + len(listed))) ** -0.5
        bias = None
        if terms:
            vectors = _distance_vectors(own, columns, scale, now)
            found = [
                by_pairs(ops.einsum("rhpd,hnd->rhpn", tokens, vectors[term]))
                for term, tokens in (("c2p", query), ("p2c", key))
                if term in terms
            ]
            if "p2c" in terms:
                found[-1] = ops.swapaxes(found[-1], 2, 3)
            bias = sum(found[1:], found[0])
        context = now.attend((query, key, value), now.tokens, columns, None, bias=bias, scale=scale)
        return now.at(askers, picks, context)


def _distance_vectors(own: Any, columns: Tensor | None, scale: float, now: Pass) -> dict:
    """For each term, what a token meets for every other place, as `by_pairs` takes them."""
    spec, mode, shared = now.spec, now.mode, now.embeddings
    most = now.tokens.examples.shape[1] or spec.max_length
    entries = _entries(np.arange(-most, most + 1), spec)
    first, width = int(entries.min()), spec.hidden_size
    table = ops.convert_to_tensor(shared.distance.embeddings)[None, first : entries.max() + 1]
    if hasattr(shared, "distance_norm"):
        table = layers.norm(shared.distance_norm, table, mode, spec.norm_epsilon, "float32")
    table = kernels.dropout(table, mode.table_lines(table.shape[1]), columns, spec.dropout)
    table = ops.cast(table, now.precision)

    length = ops.shape(now.tokens.examples)[1]
    vectors = {}
    for term in _terms(spec):
        if spec.option("share_att_key"):
            part = slice(width, 2 * width) if term == "c2p" else slice(0, width)
            x = layers.linear_part(own.qkv, table, part, mode)
            bias = ops.convert_to_tensor(own.qkv.bias)[part]
        else:
            layer = getattr(own, _TERMS[term])
            x, bias = layers.linear(layer, table, mode), layer.bias
        x = ops.cast(kernels.biased(x[0], bias) * scale, now.precision)
        # The table is by the query's place less the key's.
        in_order = ops.array(entries[:: -1 if term == "c2p" else 1] - first, "int32")
        reached = in_order[most - length + 1 : most + length + 1]
        x = ops.matmul(ops.one_hot(reached, x.shape[0], dtype=now.precision), x)
        vectors[term] = ops.transpose(
            ops.reshape(x, (-1, spec.heads, width // spec.heads)), (1, 0, 2)
        )
    return vectors


def _entries(distances: np.ndarray, spec: ModelSpec) -> np.ndarray:
    """In the table. Up to a quarter of its length each distance has its own, then ever fewer."""
    if (half := spec.option("position_buckets") // 2) > 0:
        beyond = np.maximum(np.abs(distances), half).astype(np.float32) / np.float32(half)
        share = np.log(beyond) / np.log(np.float32((_farthest(spec) - 1) / half))
        far = np.sign(distances) * (np.ceil(share * np.float32(half - 1)).astype(int) + half)
        distances = np.where(np.abs(distances) <= half, distances, far)
    return np.clip(distances + _span(spec), 0, 2 * _span(spec) - 1)


def _convolved(layer: Any, x: Tensor, now: Pass) -> Tensor:
    """Each token with its neighbours, of which those of another example count as zero."""
    tokens, kernel = now.tokens, ops.convert_to_tensor(now.mode.matrix(layer.kernel))
    taps, length = kernel.shape[0], ops.shape(tokens.examples)[1]
    sides = [[0, 0], [taps // 2, taps // 2]]
    rows, examples = ops.pad(tokens.spread(x), [*sides, [0, 0]]), ops.pad(tokens.examples, sides)
    neighbours = [
        rows[:, tap : tap + length]
        * ops.cast(ops.equal(examples[:, tap : tap + length], tokens.examples), x.dtype)[..., None]
        for tap in range(taps)
    ]
    joined = tokens.squeeze(ops.concatenate(neighbours, axis=-1))
    return layers.project(joined, ops.reshape(kernel, (-1, kernel.shape[-1])))


def _farthest(spec: ModelSpec) -> int:
    given = spec.option("max_relative_positions")
    return given if given > 0 else spec.max_positions


def _span(spec: ModelSpec) -> int:
    buckets = spec.option("position_buckets")
    return buckets if buckets > 0 else _farthest(spec)


def _terms(spec: ModelSpec) -> list[str]:
    listed = _listed(spec, "pos_att_type") if spec.option("relative_attention") else []
    return [term for term in _TERMS if term in listed]


def _listed(spec: ModelSpec, key: str) -> list[str]:
    value = spec.option(key)
    return [x.strip() for x in value.lower().split("|")] if isinstance(value, str) else value or []


DEBERTA = Deberta(
    architecture="DebertaV2",
    prefix="deberta",
    config={
        **BERT.config,
        "vocab_size": ("vocab_size", 128100),
        **dict.fromkeys(("hidden_size", "embedding_size"), ("hidden_size", 1536)),
        "layers": ("num_hidden_layers", 24),
        "heads": ("num_attention_heads", 24),
        "intermediate_size": ("intermediate_size", 6144),
        "type_vocab_size": ("type_vocab_size", 0),
        "norm_epsilon": ("layer_norm_eps", 1e-7),
        "pooler_activation": ("pooler_hidden_act", "gelu"),
        "pooler_input_dropout": ("pooler_dropout", 0.0),
        "pooler_dropout": ("cls_dropout", None),
        "tagger_dropout": (None, None),
    },
    options={
        "position_biased_input": True,
        "relative_attention": False,
        "max_relative_positions": -1,
        "position_buckets": -1,
        "pos_att_type": None,
        "norm_rel_ebd": "none",
        "share_att_key": False,
        "conv_kernel_size": 0,
        "conv_act": "tanh",
    },
    requires={"conv_groups": 1},
    masked_lm_requires={**BERT.masked_lm_requires, "legacy": True},
    encoder={
        **BERT.encoder,
        "embeddings/distance": ("encoder.rel_embeddings",),
        "embeddings/distance_norm": ("encoder.LayerNorm",),
        "block_{}/qkv": tuple(
            f"encoder.layer.{{}}.attention.self.{part}_proj" for part in ("query", "key", "value")
        ),
        "block_{}/distance_key": ("encoder.layer.{}.attention.self.pos_key_proj",),
        "block_{}/distance_query": ("encoder.layer.{}.attention.self.pos_query_proj",),
        "block_{}/conv": ("encoder.conv.conv",),
        "block_{}/conv_norm": ("encoder.conv.LayerNorm",),
    },
    heads={**BERT.heads, "pooler": "pooler.dense"},
)

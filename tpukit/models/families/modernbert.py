"""ModernBERT (Warner et al. 2024): rotary positions, a LayerNorm before each sublayer, a gated MLP,
and a window in most layers. mmBERT is one too.

The sum that runs through the blocks is float32, as it is under PyTorch's autocast: nothing
normalises it, and some of its features grow to tens of thousands.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.errors import UsageError
from tpukit.models import kernels, layers, ops, shapes
from tpukit.models.compiler import Places
from tpukit.models.families.base import Cost, Family
from tpukit.models.families.bert import BERT
from tpukit.models.families.passing import Pass
from tpukit.models.ops import Tensor, Tensors

if TYPE_CHECKING:
    from tpukit.models.spec import ModelSpec

Config = Mapping[str, Any]

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_THETAS = {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}  # as transformers 4 has them
_PERIOD = "global_attn_every_n_layers"


@dataclasses.dataclass(frozen=True)
class ModernBert(Family):
    def check(self, spec: ModelSpec) -> None:
        super().check(spec)
        for name, least in ((_PERIOD, 1), ("local_attention", 2)):
            if not isinstance(value := spec.option(name), int) or value < least:
                raise UsageError(f"The model's {name} must be {least} or more, not {value!r}.")
        # transformers 5 takes it for half of local_attention, and transformers 4 ignores it.
        spec.require({"sliding_window": spec.option("local_attention") // 2})
        if not 0 <= (rate := spec.option("mlp_dropout")) < 1:
            raise UsageError(f"The model's mlp_dropout must be from 0 to 1, not {rate!r}.")
        _check_layer_types(spec.config)
        _in_older_keys(spec.config)

    def exported_config(self, spec: ModelSpec) -> dict[str, Any]:
        config = spec.config
        rotations = {x: {"rope_type": "default", "rope_theta": _theta(config, x)} for x in _THETAS}
        kinds = [_kind(config, index) for index in range(spec.layers)]
        return {**_in_older_keys(config), "layer_types": kinds, "rope_parameters": rotations}

    def without_repeats(self, config: dict[str, Any]) -> dict[str, Any]:
        _check_layer_types(config)
        rest = {k: x for k, x in config.items() if k not in ("layer_types", "rope_parameters")}
        return {**rest, **_in_older_keys(config)}

    def embedding_layers(self, spec: ModelSpec) -> shapes.Layers:
        width = spec.hidden_size
        return {
            "word": shapes.table(spec.vocab_size, width),
            "norm": shapes.norm(width, spec.norm_bias),
        }

    def block_layers(self, spec: ModelSpec, index: int, lora_rank: int) -> shapes.Layers:
        width, inner = spec.hidden_size, spec.intermediate_size
        norm = shapes.norm(width, spec.norm_bias)
        in_attention, in_mlp = spec.option("attention_bias"), spec.option("mlp_bias")
        return {
            **({"attention_norm": norm} if index else {}),
            "qkv": shapes.linear(width, 3 * width, lora_rank, in_attention),
            "attention_output": shapes.linear(width, width, lora_rank, in_attention),
            "mlp_norm": norm,
            "expand": shapes.linear(width, 2 * inner, lora_rank, in_mlp),
            "contract": shapes.linear(inner, width, lora_rank, in_mlp),
            **({"final_norm": norm} if index == spec.layers - 1 else {}),
        }

    def initial_deviation(self, spec: ModelSpec, layer: str) -> float:
        if layer in ("classifier", "tagger", "span"):
            return spec.hidden_size**-0.5
        is_summed = layer in ("attention_output", "contract", "transform")
        return spec.initializer_range / (2 * spec.layers) ** (0.5 * is_summed)

    def window(self, spec: ModelSpec, index: int) -> int | None:
        return spec.option("local_attention") // 2 if _kind(spec.config, index) == _LOCAL else None

    def fixed(self, rows: Tensors, now: Pass) -> Any:
        """For each kind of layer, the angles of the tokens and then of any slots."""
        positions = [rows["position_ids"]]
        if "picks" in rows:
            places = ops.arange(ops.shape(positions[0])[1], dtype="int32")
            picked = ops.equal(ops.cast(rows["picks"], "int32")[..., None], places)
            positions.append(ops.sum(ops.cast(picked, "int32") * positions[0][:, None], axis=-1))
        return {
            kind: [_angles(x, _theta(now.spec.config, kind), now) for x in positions]
            for kind in _THETAS
        }

    def embed(self, own: Any, rows: Tensors, now: Pass) -> Tensor:
        x = layers.lookup(own.word, now.tokens.squeeze(rows["input_ids"]))
        return now.norm_embeddings(own.norm, x, "float32")

    def block(
        self, own: Any, index: int, x: Tensor, askers: Places, picks: Tensor | None, now: Pass
    ) -> Tensor:
        spec, mode = now.spec, now.mode
        for_scores, for_attention, for_mlp = mode.columns(part=index + 1)

        def norm(layer: Any, x: Tensor) -> Tensor:
            return layers.norm(layer, x, mode, spec.norm_epsilon, now.precision)

        def through(layer: Any, x: Tensor) -> Tensor:
            return kernels.biased(layers.linear(layer, x, mode), layers.bias(layer))

        normal = norm(own.attention_norm, x) if index else ops.cast(x, now.precision)
        asking = now.at(askers, picks, normal)
        heads = now.heads(own.qkv, normal, asking, askers, now.fixed[_kind(spec.config, index)])
        context = now.attend(heads, askers, for_scores, picks, window=self.window(spec, index))
        found = through(own.attention_output, context)
        if picks is not None:  # by a matmul, which may round but must not overflow
            x = ops.cast(x, "bfloat16") if now.precision == "bfloat16" else x
            x = kernels.wide(now.at(askers, picks, x))
        x += kernels.dropout(found, askers.lines, for_attention, spec.attention_dropout)

        inner = mode.apply(
            kernels.gate,
            layers.linear(own.expand, norm(own.mlp_norm, x), mode),
            *(layers.bias(own.expand), askers.lines, for_mlp),
            name=spec.activation,
            rate=spec.option("mlp_dropout"),
        )
        x += through(own.contract, inner)
        return norm(own.final_norm, x) if index == spec.layers - 1 else x

    def cost(self, width: int, inner: int, attended: int, wide: int) -> Cost:
        return Cost(
            query_weights=2 * width * width + 3 * width * inner,
            key_weights=2 * width * width,
            # Queries, keys, values and their result; the input and the output of two LayerNorms;
            # both halves of the MLP's middle, and their product.
            kept=4 * attended + 2 * (1 + wide) * width + 3 * inner,
            carried=wide * width,
            gradients=(1 + wide) * width + inner,
            swept_forwards=(12 + 8 * wide) * width + 3 * inner,
            swept_backwards=(16 + 10 * wide) * width + 5 * inner,
        )


def _in_older_keys(config: Config) -> dict[str, Any]:
    """What transformers 5 has as `layer_types` and `rope_parameters`, which come first if given."""
    return {_PERIOD: _period(config), **{key: _theta(config, x) for x, key in _THETAS.items()}}


def _period(config: Config) -> int:
    kinds = list(config.get("layer_types") or ())
    if _GLOBAL in kinds[1:]:
        return kinds.index(_GLOBAL, 1)
    return max(len(kinds), config.get(_PERIOD) or MODERNBERT.options[_PERIOD])


def _kind(config: Config, index: int) -> str:
    return _LOCAL if index % _period(config) else _GLOBAL


def _check_layer_types(config: Config) -> None:
    given = list(config.get("layer_types") or ())
    if given != [_kind(config, index) for index in range(len(given))]:
        raise UsageError(
            f"tpukit does not support models with layer_types={given}: the first layer and "
            f"every nth must have {_GLOBAL}, and the others {_LOCAL}."
        )


def _theta(config: Config, kind: str) -> float:
    given, key = config.get("rope_parameters") or {}, _THETAS[kind]
    own = given.get(kind) or {}
    if (
        own.get("rope_type", own.get("type", "default")) != "default"
        or given.keys() - _THETAS.keys()
    ):
        raise UsageError(f"tpukit does not support models with rope_parameters={given}.")
    theta = own.get("rope_theta", config.get(key, MODERNBERT.options[key]))
    if theta is None and kind == _LOCAL:
        return _theta(config, _GLOBAL)
    if not isinstance(theta, int | float) or theta <= 0:
        raise UsageError(f"The model's {key} must be above 0, not {theta!r}.")
    return float(theta)


def _angles(positions: Tensor, theta: float, now: Pass) -> Any:
    """Their cosines and sines, [rows, places, half a head], rounded as PyTorch rounds them."""
    size = now.spec.hidden_size // now.spec.heads
    rates = 1 / np.float32(theta) ** (np.arange(0, size, 2, np.float32) / np.float32(size))
    angles = ops.cast(positions, "float32")[..., None] * rates
    return now.mode.compiler.pin(ops.cos(angles), ops.sin(angles))


MODERNBERT = ModernBert(
    architecture="ModernBert",
    prefix="model",
    config={
        **BERT.config,
        "vocab_size": ("vocab_size", 50368),
        "layers": ("num_hidden_layers", 22),
        "intermediate_size": ("intermediate_size", 1152),
        "max_positions": ("max_position_embeddings", 8192),
        "type_vocab_size": (None, 0),
        "activation": ("hidden_activation", "gelu"),
        "transform_activation": ("classifier_activation", "gelu"),
        "norm_epsilon": ("norm_eps", 1e-5),
        "dropout": ("embedding_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        **dict.fromkeys(
            ("pooler_dropout", "tagger_dropout", "span_dropout"), ("classifier_dropout", 0.0)
        ),
        "pooling": ("classifier_pooling", "cls"),
        "norm_bias": ("norm_bias", False),
        "transform_bias": ("classifier_bias", False),
        "decoder_bias": ("decoder_bias", True),
        "pad_token_id": ("pad_token_id", 50283),
    },
    options={
        "attention_bias": False,
        "mlp_bias": False,
        "mlp_dropout": 0.0,
        "local_attention": 128,
        _PERIOD: 3,
        _THETAS[_GLOBAL]: 160_000.0,
        _THETAS[_LOCAL]: 10_000.0,
    },
    requires={"rope_scaling": None, "head_dim": None},
    encoder={
        "embeddings/word": ("embeddings.tok_embeddings",),
        "embeddings/norm": ("embeddings.norm",),
        "block_{}/attention_norm": ("layers.{}.attn_norm",),
        "block_{}/qkv": ("layers.{}.attn.Wqkv",),
        "block_{}/attention_output": ("layers.{}.attn.Wo",),
        "block_{}/mlp_norm": ("layers.{}.mlp_norm",),
        "block_{}/expand": ("layers.{}.mlp.Wi",),
        "block_{}/contract": ("layers.{}.mlp.Wo",),
        "block_{}/final_norm": ("final_norm",),
    },
    heads={
        **dict.fromkeys(("classifier", "tagger", "span"), "classifier"),
        "transform": "head.dense",
        "norm": "head.norm",
        "decoder": "decoder",
    },
    transforms_always=True,
)

"""Moves weights between the encoder's names and layout and those of Hugging Face's files."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpukit import storage
from tpukit.console import say
from tpukit.errors import UsageError
from tpukit.hub import layouts
from tpukit.hub.source import ModelSource
from tpukit.models.families import Family
from tpukit.models.heads import HEADS
from tpukit.models.heads.scale import TargetScale
from tpukit.models.layers import LORA_SCALE
from tpukit.models.shapes import is_adapter
from tpukit.models.spec import ModelSpec

_WORDS = "embeddings/word/embeddings"
_CLASSIFIER = "head/classifier"
_ANSWERS = tuple(f"head/{head.last_layer}" for head in HEADS.values() if head.last_layer)


def their_names(name: str, family: Family) -> list[str]:
    """The tensors of a PyTorch checkpoint that make up our weight `name`."""
    layer, kind = name.rsplit("/", 1)
    suffix = "bias" if kind in ("bias", "beta") else "weight"
    if layer.startswith("head/"):
        own = layer.removeprefix("head/")  # sentence-transformers' layers are alike in any family
        return [f"{family.heads.get(own, own)}.{suffix}"]
    index = re.findall(r"\d+", layer)
    modules = family.encoder[re.sub(r"\d+", "{}", layer)]
    return [f"{family.prefix}.{module.format(*index)}.{suffix}" for module in modules]


def to_theirs(
    weights: Mapping[str, Any], family: Family, scale: TargetScale | None = None
) -> dict[str, np.ndarray]:
    """The tensors of a PyTorch checkpoint, with any LoRA adapters and `scale` merged in."""
    tensors: dict[str, np.ndarray] = {}
    for name, weight in _without_adapters(weights):
        value = weight.numpy()
        if name.endswith("kernel") and (down := weights.get(f"{name}_lora_down")) is not None:
            value = value + LORA_SCALE * down.numpy() @ weights[f"{name}_lora_up"].numpy()
        if scale and name.startswith(_CLASSIFIER):
            value = scale.fold(value, name.endswith("bias"))
        names = their_names(name, family)
        parts = np.split(value.T if name.endswith("kernel") else value, len(names))
        tensors.update(zip(names, map(np.ascontiguousarray, parts), strict=True))
    return tensors


def load(network: Any, source: ModelSource | None, keep_head: bool, seed: int) -> list[str]:
    """Takes what `source` has, draws the rest from `seed`, and returns the names drawn."""
    named = network.named_weights()
    unset = _assign(named, network.spec, source, keep_head) if source else list(named)
    _initialise({name: named[name] for name in unset}, network.spec, seed)
    return unset


def _assign(
    weights: Mapping[str, Any], spec: ModelSpec, source: ModelSource, keep_head: bool
) -> list[str]:
    """Assigns the checkpoint's values, and returns the names of the weights left unset.

    Those are adapters and a new head, which still takes a pretrained pooler or masked-LM layer.
    """
    tensors = layouts.open_tensors(source, spec.family)
    saved_scale = TargetScale.of_config(source.read_json("config.json") or {})
    unset = [name for name in weights if is_adapter(name)]
    for name, weight in _without_adapters(weights):
        names = their_names(name, spec.family)
        missing = [theirs for theirs in names if theirs not in tensors]
        if name.startswith("head/") and not keep_head and (missing or name.startswith(_ANSWERS)):
            unset.append(name)
            continue
        if missing:
            raise UsageError(f"{source} lacks the tensor {missing[0]}, so it is not a whole model.")
        parts = [tensors[theirs]().astype(np.float32, copy=False) for theirs in names]
        value = np.concatenate(parts) if len(parts) > 1 else parts[0]
        value = value.T if name.endswith("kernel") else value
        if name in (_WORDS, "head/decoder/bias") and len(value) < spec.vocab_size:
            if name == _WORDS:
                new = spec.vocab_size - len(value)
                say(f"Embeddings {spec.vocab_size:,}, of which {new:,} new, for added tokens")
            value = _grown(value, spec.vocab_size, spec)
        if value.shape != tuple(weight.shape):
            raise UsageError(
                f"{names[0]} of {source} gives the shape {value.shape}, but the config asks for "
                f"{tuple(weight.shape)}. To change a model's size, add --from_scratch."
            )
        if name.startswith(_CLASSIFIER) and value.shape[-1] == 1:
            value = saved_scale.unfold(value, name.endswith("bias"))
        weight.assign(value)
    return unset


def _initialise(weights: Mapping[str, Any], spec: ModelSpec, seed: int) -> None:
    """Draws weights as the family does. Adapters start by changing nothing, as LoRA's do."""
    random = np.random.default_rng(seed)
    for name, weight in weights.items():
        if name.endswith(("kernel", "embeddings")):
            deviation = spec.family.initial_deviation(spec, name.split("/")[1])
            value = random.standard_normal(weight.shape, np.float32) * deviation
        elif name.endswith("lora_down"):
            value = random.uniform(-1, 1, weight.shape).astype(np.float32) / weight.shape[0] ** 0.5
        else:
            value = np.full(weight.shape, name.endswith("gamma"), np.float32)
        weight.assign(value)


def fingerprint(source: ModelSource) -> list[str]:
    return list(map(storage.fingerprint, layouts.files(source).values()))


def _without_adapters(weights: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, weight) for name, weight in weights.items() if not is_adapter(name)]


def _grown(value: np.ndarray, size: int, spec: ModelSpec) -> np.ndarray:
    """Added tokens start near the mean of the others, and always at the same values."""
    shape = (size - len(value), *value.shape[1:])
    noise = np.random.default_rng(0).standard_normal(shape, np.float32) * spec.initializer_range
    return np.concatenate([value, value.mean(axis=0) + noise])

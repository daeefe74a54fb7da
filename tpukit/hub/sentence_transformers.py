"""Reads sentence-transformers' folders in both their forms, and writes the older one.

Every release reads that, and Text Embeddings Inference reads no other.
"""

import contextlib
import functools
import json
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpukit import storage
from tpukit.errors import UsageError
from tpukit.hub.source import ModelSource
from tpukit.hub.tensor_files import Tensors, open_pickle, open_safetensors, save_tensors
from tpukit.models.heads.modules import ACTIVATIONS, POOLINGS, Modules, class_name
from tpukit.models.spec import ModelSpec

_LIST, _ENCODER, _MODEL = FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
FOLDERS = ("1_Pooling", "2_Dense", "3_Dense")
_WEIGHTS = {"model.safetensors": open_safetensors, "pytorch_model.bin": open_pickle}
_OLD_ACTIVATION = "sbert_ce_default_activation_function"


def is_embedder(source: ModelSource) -> bool:
    return bool(_folders(source, "Pooling"))


def is_reranker(source: ModelSource, spec: ModelSpec) -> bool:
    """Whether a model with one logit was saved as a cross-encoder."""
    if _OLD_ACTIVATION in spec.config or "sentence_transformers" in spec.config:
        return True
    with contextlib.suppress(UsageError):
        return (source.read_json(_MODEL) or {}).get("model_type") == "CrossEncoder"
    return False


def read(source: ModelSource, spec: ModelSpec, embeds: bool) -> Modules:
    """What a folder says of its use as an embedding model, or else as a reranker."""
    encoder, model = (source.read_json(name) or {} for name in (_ENCODER, _MODEL))
    tokenizer = source.read_json("tokenizer_config.json") or {}
    length = encoder.get("max_seq_length") or tokenizer.get("model_max_length") or spec.max_length
    found: dict[str, Any] = {"max_seq_length": int(min(length, spec.max_length))}
    if not embeds:
        activation = model.get("activation_fn") or (
            spec.config.get("sentence_transformers", {}).get("activation_fn")
            or spec.config.get(_OLD_ACTIVATION, "")
        )
        is_sigmoid = class_name(activation or "") != "Identity"
        return Modules(**found if is_reranker(source, spec) else {}, sigmoid=is_sigmoid)

    found["do_lower_case"] = bool(encoder.get("do_lower_case"))
    for key in ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"):
        found.update({key: model[key]} if model.get(key) else {})
    listed = _listed(source)
    kinds = [kind for kind, _ in listed]
    if kinds in ([], ["Transformer"]):
        return Modules(**found)
    usual = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]
    if kinds not in (usual, [*usual, "Normalize"]):
        raise UsageError(
            f"{source} has the modules {', '.join(kinds)}. tpukit knows a Transformer, then "
            "Pooling, then any Dense ones, and then Normalize."
        )
    pooling = _config(source, listed[1][1])
    names = pooling.get("pooling_mode") or [k for k, key in POOLINGS.items() if pooling.get(key)]
    names = [names] if isinstance(names, str) else names or ["mean"]
    if unknown := set(names) - POOLINGS.keys():
        raise UsageError(f"{source} pools by {min(unknown)}, which tpukit does not know.")
    return Modules(
        pooling=names,
        include_prompt=pooling.get("include_prompt", True),
        dense=[_dense(source, path) for kind, path in listed if kind == "Dense"],
        normalize="Normalize" in kinds,
        **found,
    )


def dense_tensors(source: ModelSource) -> Tensors:
    """Those of any dense modules, as dense_0.weight and so on."""

    def tensor(path: str, name: str) -> np.ndarray:
        for file, open_file in _WEIGHTS.items():
            if local := source.fetch(posixpath.join(path, file)):
                if read := open_file(local, f"{path}/{file} of {source}").get(name):
                    return read()
                break
        raise UsageError(f"{source} lacks {name} in {path}, so it is not a whole model.")

    return {
        f"dense_{index}.{name}": functools.partial(tensor, path, f"linear.{name}")
        for index, path in enumerate(_folders(source, "Dense"))
        for name in ("weight", "bias")
    }


def write(
    folder: str, modules: Modules, spec: ModelSpec, tensors: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Writes all but the encoder's own files. Returns its tensors, as a bare encoder has them."""

    def save(name: str, content: Any) -> None:
        storage.write_bytes(storage.join(folder, name), json.dumps(content, indent=2).encode())

    kinds = ["Transformer", "Pooling", *["Dense"] * len(modules.dense)]
    kinds += ["Normalize"] * modules.normalize
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    types = [f"sentence_transformers.models.{kind}" for kind in kinds]
    listed = enumerate(zip(paths, types, strict=True))
    save(_LIST, [{"idx": i, "name": str(i), "path": path, "type": x} for i, (path, x) in listed])
    save(_ENCODER, {key: getattr(modules, key) for key in ("max_seq_length", "do_lower_case")})
    keys = "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"
    model = {key: value for key in keys if (value := getattr(modules, key)) is not None}
    save(_MODEL, {"model_type": "SentenceTransformer", **model})

    pooling: dict[str, Any] = {key: name in modules.pooling for name, key in POOLINGS.items()}
    if list(modules.pooling) != [name for name in POOLINGS if name in modules.pooling]:
        pooling = {"pooling_mode": modules.pooling}  # the older form has only one order
    pooling.update(word_embedding_dimension=spec.hidden_size, include_prompt=modules.include_prompt)
    save(f"{paths[1]}/config.json", pooling)
    for index, dense in enumerate(modules.dense):
        start, path = f"dense_{index}.", paths[2 + index]
        own = {k.replace(start, "linear."): x for k, x in tensors.items() if k.startswith(start)}
        save(f"{path}/config.json", dense)
        save_tensors(storage.join(folder, path, "model.safetensors"), own, {"format": "pt"})
    prefix = f"{spec.family.prefix}."
    return {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}


def _folders(source: ModelSource, wanted: str) -> list[str]:
    """Every task asks this, so it must not fail, as it would offline for a file never sought."""
    with contextlib.suppress(UsageError):
        return [path for kind, path in _listed(source) if kind == wanted]
    return []


def _listed(source: ModelSource) -> list[tuple[str, str]]:
    """Each module's kind and folder."""
    listed: Any = source.read_json(_LIST) or []
    try:
        found = [(class_name(module["type"]), module["path"]) for module in listed]
        if not any(path.startswith("/") or ".." in path for _, path in found):
            return found
    except (AttributeError, KeyError, TypeError):
        pass
    raise UsageError(
        f"{_LIST} of {source} must list each module's type, and its path in the model."
    )


def _config(source: ModelSource, path: str) -> dict[str, Any]:
    config = source.read_json(posixpath.join(path, "config.json"))
    if config is None:
        raise UsageError(f"{source} lacks {path}/config.json, so it is not a whole model.")
    return config


def _dense(source: ModelSource, path: str) -> dict[str, Any]:
    config = {"bias": True, "activation_function": "torch.nn.Tanh", **_config(source, path)}
    keys = "in_features", "out_features", "bias", "activation_function"
    is_known = class_name(config["activation_function"]) in ACTIVATIONS
    if not is_known or config.get("use_residual") or not config.keys() >= set(keys):
        raise UsageError(
            f"{path} of {source} must be a plain dense layer, with one of {', '.join(ACTIVATIONS)}."
        )
    return {key: config[key] for key in keys}

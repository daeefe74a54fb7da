"""Finds the config and the tensors of a model, whichever program saved it."""

import importlib.util
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tpukit import storage
from tpukit.errors import UsageError
from tpukit.hub import sentence_transformers, tensorflow_files
from tpukit.hub.adapters import Adapter
from tpukit.hub.source import ModelSource
from tpukit.hub.tensor_files import Tensors, open_pickle, open_safetensors
from tpukit.models.families import Family, family_of
from tpukit.models.spec import ModelSpec

_FORMATS = {  # by preference
    "model.safetensors": open_safetensors,
    "pytorch_model.bin": open_pickle,
    "tf_model.h5": tensorflow_files.open_h5,
}
_UNREAD = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".keras", ".msgpack", ".onnx", ".pb")


def read_config(source: ModelSource) -> dict[str, Any]:
    config = _own_config(source)
    if config is None and (adapter := Adapter.find(source)):
        config = _own_config(adapter.base)
        config = config and adapter.with_head(config, family_of(config))
    if config is None:
        raise UsageError(f"{source} has no config.json, so it is not a whole Hugging Face model.")
    return config


def read_spec(source: ModelSource, overrides: Mapping[str, str]) -> ModelSpec:
    config = read_config(source)
    family = family_of(config)
    known = {*(key for key, _ in family.config.values() if key), *family.options}
    config = family.without_repeats(config) if overrides else config
    for key, text in overrides.items():
        if key not in known and key not in config:
            raise UsageError(
                f"--config_overrides names {key}, which this model does not have. "
                f"It has: {', '.join(sorted(known))}."
            )
        config[key] = _literal(text)
    return ModelSpec.from_config(config)


def files(source: ModelSource) -> dict[str, str]:
    """A local copy of each file that the model's weights come from, by name."""
    found, adapter = _find(source)
    return {**found, **(adapter.files if adapter else {})}


def open_tensors(source: ModelSource, family: Family) -> Tensors:
    """The tensors, named as transformers names those of a PyTorch model with a head."""
    found, adapter = _find(source)
    first = next(iter(found))
    tensors: dict[str, Callable[[], np.ndarray]] = {}
    if first.endswith(".index"):
        tensors.update(tensorflow_files.open_checkpoint(found, f"{first} of {source}"))
    else:
        extension = first.rpartition(".")[2]
        read = next((x for k, x in _FORMATS.items() if k.endswith(extension)), open_safetensors)
        for name, path in found.items():
            tensors.update(read(path, f"{name} of {source}"))
    whole = {**_standard(tensors, family), **sentence_transformers.dense_tensors(source)}
    return adapter.merged(whole, _standard(adapter.tensors, family)) if adapter else whole


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _own_config(source: ModelSource) -> dict[str, Any] | None:
    config = source.read_json("config.json")
    if config is None and (config := source.read_json("bert_config.json")):
        return {"model_type": "bert", **config}
    return config


def _find(source: ModelSource) -> tuple[dict[str, str], Adapter | None]:
    """The files of a whole model, and any adapter that is to be merged into it."""
    found = _whole(source)
    if adapter := None if found else Adapter.find(source):
        source = adapter.base
        found = _whole(source)
    if found:
        return found, adapter
    names = [] if source.on_hub else storage.list_folder(source.location)
    for name in names:
        if name.endswith(_UNREAD) and name != "training_args.bin":
            raise UsageError(
                f"{source} holds {name}, and tpukit reads {', '.join(_FORMATS)} or a checkpoint of "
                "google-research/bert. Load it with the program that made it, and save it as one "
                "of those with save_pretrained()."
            )
    raise UsageError(
        f"{source} has no weights in {', '.join(_FORMATS)}. "
        "To train it from random weights, add --from_scratch."
    )


def _whole(source: ModelSource) -> dict[str, str]:
    lacks_torch = False
    for whole in _FORMATS:
        index = None if source.fetch(whole) else source.read_json(f"{whole}.index.json")
        if not (index or source.fetch(whole)):
            continue
        if whole.endswith(".bin") and not importlib.util.find_spec("torch"):
            lacks_torch = True
            continue
        return _fetch(source, sorted(set(index["weight_map"].values())) if index else [whole])
    found = _fetch(source, tensorflow_files.checkpoint_files(source))
    if lacks_torch and not found:
        raise UsageError(
            f"{source} has its weights only as pytorch_model.bin, which takes PyTorch to read. "
            "Either `pip install torch`, or pass a --revision that has model.safetensors (on the "
            "Hub, often a pull request such as refs/pr/1)."
        )
    return found


def _fetch(source: ModelSource, names: list[str]) -> dict[str, str]:
    found = {name: path for name in names if (path := source.fetch(name))}
    if missing := set(names) - found.keys():
        raise UsageError(f"{source} lacks {min(missing)}, which its index lists.")
    return found


def _standard(tensors: Tensors, family: Family) -> Tensors:
    """Undoes two variations: old names for LayerNorm, and a bare encoder's lack of a prefix."""
    inner = [
        x.partition(".")[2] for x in family.heads.values() if x.startswith(f"{family.prefix}.")
    ]
    modules = [*inner, *(names[0] for names in family.encoder.values())]
    own, renamed = {module.partition(".")[0] for module in modules}, {}
    for name, read in tensors.items():
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        renamed[f"{family.prefix}.{name}" if name.partition(".")[0] in own else name] = read
    return renamed

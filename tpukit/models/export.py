"""Writes a trained model as a folder that PyTorch's transformers loads."""

import json
from collections.abc import Mapping
from typing import Any

from tpukit import storage
from tpukit.errors import UsageError
from tpukit.models import weights
from tpukit.models.spec import ModelSpec
from tpukit.models.tensor_files import save_tensors
from tpukit.models.tokenizer import TOKENIZER_FILES, save_tokenizer

FORMAT_VERSION = 1
MODEL_FILES = (
    *("config.json", "model.safetensors", "pytorch_model.bin", "tf_model.h5"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
)
_OUTDATED_KEYS = ("_name_or_path", "num_labels", "_num_labels", "transformers_version", "dtype")


def export(
    folder: str,
    model: Any,
    tokenizer: Any | None,
    head_config: Mapping[str, Any],
    trained_with: Mapping[str, Any],
    keep_tokenizer: bool = False,
) -> None:
    """config.json is removed first and written last, so a half-written folder never loads."""
    spec: ModelSpec = model.spec
    for name in (*MODEL_FILES, *(() if keep_tokenizer and tokenizer is None else TOKENIZER_FILES)):
        storage.remove(storage.join(folder, name))

    tensors = weights.to_theirs(model.named_weights(), spec.family)
    save_tensors(storage.join(folder, "model.safetensors"), tensors, {"format": "pt"})
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)

    config = {key: value for key, value in spec.config.items() if key not in _OUTDATED_KEYS}
    config.update(
        head_config, torch_dtype="float32", tpukit={"format": FORMAT_VERSION, **trained_with}
    )
    storage.write_bytes(storage.join(folder, "config.json"), json.dumps(config, indent=2).encode())


def trained_with(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """What `export` noted about a model's training; empty for a model from elsewhere."""
    notes = config.get("tpukit") or {}
    if notes.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise UsageError("This model was exported by a newer tpukit. Upgrade tpukit to use it.")
    return notes

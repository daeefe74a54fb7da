"""Writes a trained model as a folder that PyTorch's transformers loads."""

import json
import pathlib
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tpukit import storage
from tpukit.errors import StorageError, UsageError
from tpukit.hub import sentence_transformers, weights
from tpukit.hub.tensor_files import save_tensors
from tpukit.hub.tokenizer import TOKENIZER_FILES
from tpukit.models.heads import modules
from tpukit.models.spec import ModelSpec

FORMAT_VERSION = 1
MODEL_FILES = (
    *("config.json", "model.safetensors", "pytorch_model.bin", "tf_model.h5"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *sentence_transformers.FILES,
    *sentence_transformers.FOLDERS,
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
    """Replaces any model in `folder`, which stays whole until this one is."""
    with replacing_model(folder, keep_tokenizer and tokenizer is None) as staged:
        write_model(staged, model, tokenizer, head_config, trained_with)


def save_pretrained(folder: str, model: Any, tokenizer: Any | None) -> None:
    """The same for a model of transformers. With no tokenizer, that of `folder` is kept."""
    with replacing_model(folder, keep_tokenizer=tokenizer is None) as staged:
        for thing in (model, tokenizer):
            if thing is not None:
                write_pretrained(staged, thing)


def replacing_model(
    folder: str, keep_tokenizer: bool = False, outdated: Sequence[str] = ()
) -> AbstractContextManager[str]:
    """Weights in every format go, since transformers might prefer the older ones."""
    vital = ("config.json", *(() if keep_tokenizer else TOKENIZER_FILES))
    return storage.replacing(folder, vital, (*MODEL_FILES, *outdated))


def write_pretrained(folder: str, thing: Any) -> None:
    """transformers' `save_pretrained`, made to reach a bucket."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            thing.save_pretrained(scratch)
        except Exception as error:  # tokenizers and safetensors raise no OSError
            if not isinstance(error, OSError) and "(os error " not in str(error):
                raise
            raise StorageError(
                f"Cannot write {scratch}, on the way to {folder}/: {error}"
            ) from None
        for path in filter(pathlib.Path.is_file, pathlib.Path(scratch).iterdir()):
            if path.name == "tokenizer_config.json":
                path.write_text(json.dumps(_for_both(json.loads(path.read_bytes())), indent=2))
            with storage.writing(storage.join(folder, path.name)) as temporary:
                shutil.move(path, temporary)


def _for_both(settings: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer's settings in the words of transformers 4, which 5 reads but does not write."""
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def write_model(
    folder: str,
    model: Any,
    tokenizer: Any | None,
    head_config: Mapping[str, Any],
    trained_with: Mapping[str, Any],
) -> None:
    """Fills the folder that `replacing_model` gives."""
    spec: ModelSpec = model.spec
    tensors = weights.to_theirs(model.named_weights(), spec.family, model.architecture.head.scale)
    if modules.CONFIG_KEY in head_config:
        tensors = sentence_transformers.write(
            folder, modules.Modules.of_config(head_config), spec, tensors
        )
    save_tensors(storage.join(folder, "model.safetensors"), tensors, {"format": "pt"})
    if tokenizer is not None:
        write_pretrained(folder, tokenizer)

    config = {key: value for key, value in spec.config.items() if key not in _OUTDATED_KEYS}
    config.update(spec.family.exported_config(spec))
    config.update(
        head_config, torch_dtype="float32", tpukit={"format": FORMAT_VERSION, **trained_with}
    )
    config.pop(modules.CONFIG_KEY, None)
    storage.write_bytes(storage.join(folder, "config.json"), json.dumps(config, indent=2).encode())


def trained_with(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """What `export` noted about a model's training; empty for a model from elsewhere."""
    notes = config.get("tpukit") or {}
    if notes.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise UsageError("This model was exported by a newer tpukit. Upgrade tpukit to use it.")
    return notes

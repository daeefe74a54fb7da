"""Loads a tokenizer, from a model's files or from a bare vocabulary, and saves one."""

import copy
import dataclasses
import json
import os
import pathlib
import posixpath
import re
import tempfile
from collections.abc import Mapping
from typing import Any

from tpukit import storage
from tpukit.devices import imports
from tpukit.errors import UsageError
from tpukit.hub import vocabulary
from tpukit.hub.adapters import Adapter
from tpukit.hub.source import ModelSource

_SENTENCEPIECE = ("sentencepiece.bpe.model", "spm.model")
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", *_SENTENCEPIECE)
_EXTRAS = ("special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", "tokenizer_config.json", *_EXTRAS)


def load_tokenizer(source: ModelSource, model_type: str | None = None) -> Any | None:
    """A transformers tokenizer, or None if `source` has no vocabulary.

    Args:
        source: A model, a tokenizer's folder, or one file of a bare vocabulary.
        model_type: That of the model which it is for. It decides whether a bare vocabulary gives
            token types.
    """
    if not source.on_hub and storage.exists(source.location):
        if posixpath.basename(source.location) == "tokenizer.json":
            source = dataclasses.replace(source, location=posixpath.dirname(source.location) or ".")
        elif not storage.is_folder(source.location):
            files = _read(_named_by(source.location))
            return _assemble(source, vocabulary.complete(str(source), files, {}, model_type), {})

    kind = next(filter(source.fetch, _VOCABULARIES), None)
    if kind is None:
        adapter = Adapter.find(source)
        is_based = adapter and adapter.base.location != source.location
        return load_tokenizer(adapter.base, model_type) if adapter and is_based else None
    config = source.read_json("config.json") or {}
    settings = source.read_json("tokenizer_config.json") or {}
    if kind == "tokenizer.json" and (config or "tokenizer_class" in settings):
        if not storage.is_remote(source.location):
            return _load(source, source.location)
    elif kind not in _SENTENCEPIECE:
        extras = _fetch(source, *_EXTRAS)
        given = {**(source.read_json("special_tokens_map.json") or {}), **settings}
        if config.get("tokenizer_class"):
            given.setdefault("tokenizer_class", config["tokenizer_class"])
        files = _read(_fetch(source, kind, *["merges.txt"] * (kind == "vocab.json")))
        model_type = model_type or config.get("model_type")
        return _assemble(source, vocabulary.complete(str(source), files, given, model_type), extras)
    return _assemble(source, {}, _fetch(source, "config.json", *TOKENIZER_FILES))


def blank_tokenizer(source: ModelSource, model_type: str) -> Any:
    """The kind of tokenizer that a type of model has, with next to no vocabulary."""
    if model_type == "roberta":
        tokens = [*vocabulary.BPE_TOKENS.values(), vocabulary.BYTE_LEVEL_SPACE]
        ids = {token: index for index, token in enumerate(tokens)}
        files, given = {"vocab.json": json.dumps(ids), "merges.txt": ""}, {}
    elif model_type in ("bert", "distilbert", "electra"):
        tokens = [*vocabulary.WORDPIECE_TOKENS.values(), "a"]
        files, given = {"vocab.txt": "\n".join(tokens)}, {"do_lower_case": True}
    else:
        raise UsageError(
            f"{source} has no tokenizer to take the normalisation of text from. "
            f"Name a model of type {model_type} that has one."
        )
    return _assemble(source, vocabulary.complete(str(source), files, given, model_type), {})


def with_settings(tokenizer: Any, settings: Mapping[str, Any]) -> Any:
    """A copy that is saved with these entries in its tokenizer_config.json, and acts on them."""
    changed = copy.deepcopy(tokenizer)
    changed.init_kwargs.update(settings)
    for name, value in settings.items():
        setattr(changed, name, value)
    if settings.get("add_prefix_space"):  # programs that read tokenizer.json alone need it there
        backend = changed.backend_tokenizer
        for stage in (backend.pre_tokenizer, backend.post_processor):
            for step in stage if type(stage).__name__ == "Sequence" else [stage]:
                if hasattr(step, "add_prefix_space"):
                    step.add_prefix_space = True
    return changed


def _named_by(path: str) -> dict[str, str]:
    """The files of the vocabulary that `path` is one of, by their usual names."""
    if match := re.fullmatch(r"(.*)(vocab\.json|merges\.txt)", path):
        return {name: match[1] + name for name in ("vocab.json", "merges.txt")}
    return {"tokenizer.json" if path.endswith(".json") else "vocab.txt": path}


def _fetch(source: ModelSource, *names: str) -> dict[str, str]:
    return {name: path for name in names if (path := source.fetch(name))}


def _read(paths: Mapping[str, str]) -> vocabulary.Files:
    files = {}
    for name, path in paths.items():
        try:
            files[name] = storage.read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text, so it is not a {name}.") from None
    return files


def _assemble(source: ModelSource, written: vocabulary.Files, linked: Mapping[str, str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in written.items():
            pathlib.Path(folder, name).write_text(text, encoding="utf-8")
        for name, path in linked.items():
            os.symlink(os.path.abspath(path), os.path.join(folder, name))
        return _load(source, folder)


def _load(source: ModelSource, location: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    with imports.without("torch"):
        from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location, revision=source.revision, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load the tokenizer of {source}: {reason}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"The tokenizer of {source} has no fast version, which tpukit needs.")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UsageError(
            f"The tokenizer of {source} has special tokens and no others. Check that its "
            f"vocabulary is whole, and of the kind that a {type(tokenizer).__name__} reads."
        )
    return tokenizer

"""Loads the tokenizer that goes with a model."""

import os
import tempfile
from typing import Any

from tpukit import storage
from tpukit.errors import UsageError
from tpukit.models.source import ModelSource

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


def load_tokenizer(source: ModelSource) -> Any | None:
    """A transformers tokenizer, or None if `source` has no vocabulary.

    The check comes first because transformers would make up an empty vocabulary.
    """
    if not any(map(source.fetch, _VOCABULARIES)):
        return None
    if not storage.is_remote(source.location):
        return _load(source, source.location)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("config.json", *TOKENIZER_FILES):
            if path := source.fetch(name):
                os.symlink(os.path.abspath(path), os.path.join(folder, name))
        return _load(source, folder)


def _load(source: ModelSource, location: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location, revision=source.revision, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = str(error).partition("\n")[0]
        raise UsageError(f"Cannot load the tokenizer of {source}: {reason}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"The tokenizer of {source} has no fast version, which tpukit needs.")
    return tokenizer

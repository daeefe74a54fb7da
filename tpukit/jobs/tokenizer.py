"""`tpukit tokenizer`: learn a new vocabulary, of the kind that a model's own tokenizer has."""

import re
from collections.abc import Iterator
from typing import Any

from tpukit import storage
from tpukit.config import Config
from tpukit.console import count, say
from tpukit.data import sampling
from tpukit.data.chunk import Columns
from tpukit.data.readers import Source, open_source
from tpukit.errors import UsageError
from tpukit.hub.export import write_pretrained
from tpukit.hub.layouts import read_spec
from tpukit.hub.source import ModelSource
from tpukit.hub.tokenizer import TOKENIZER_FILES, blank_tokenizer, load_tokenizer
from tpukit.jobs.own_inputs import protect_inputs

_WEIGHTS = re.compile(r".*model.*\.(safetensors|bin|h5)")


def train_tokenizer(config: Config) -> None:
    folder = config.require("output_dir")
    model = ModelSource(config.require("model"), config.model.revision, config.cache_dir)
    columns = Columns(text=config.data.text_columns, form="none", encoding=config.data.encoding)
    source = open_source(config.require("input_files"), columns)
    with storage.sole_writer(folder):
        _check_output(config, folder)
        _make(config, model, source, folder)


def _make(config: Config, model: ModelSource, source: Source, folder: str) -> None:
    spec = read_spec(model, {})
    template = load_tokenizer(model) or blank_tokenizer(model, spec.config["model_type"])

    say(f"Reading    {source.name}")
    sample = sampling.draw(_texts(source), config.maths.seed)
    if not any(passage.strip() for passage in sample.passages):
        raise UsageError(f"{source.name} holds no text.")
    share = "all" if sample.size == sample.total else f"an even sample of {_mib(sample.size)}"
    say(f"Learning   from {share} of its {_mib(sample.total)} of text")
    size = config.files.vocab_size or spec.vocab_size
    tokenizer = _learn(template, sample, size)
    with storage.replacing(folder, TOKENIZER_FILES) as staged:
        write_pretrained(staged, tokenizer)
    fewer = f" (the text is too short for {size:,})" * (len(tokenizer) < size)
    say(f"Saved      {count(len(tokenizer), f'{_kind(tokenizer)} token')}{fewer} in {folder}")


def _check_output(config: Config, folder: str) -> None:
    storage.settle(folder)
    names = storage.list_folder(folder)
    if any(map(_WEIGHTS.fullmatch, names)):
        raise UsageError(
            f"{folder} holds a model, which a new vocabulary would not fit. "
            "Choose another --output_dir."
        )
    if set(names) & set(TOKENIZER_FILES) and not config.output.overwrite_output_dir:
        raise UsageError(
            f"{folder} already holds a tokenizer. Choose another --output_dir, or add "
            "--overwrite_output_dir to replace it."
        )
    protect_inputs(config, ["input_files"], "output_dir", TOKENIZER_FILES)


def _texts(source: Source) -> Iterator[str]:
    for chunk in source.chunks():
        if not chunk.texts:
            raise UsageError(
                f"{chunk.source} holds token ids, and a vocabulary is learned from text. "
                "Give text, or name its column with --text_columns."
            )
        for column in chunk.texts:
            yield from column


def _learn(template: Any, sample: sampling.Sample, size: int) -> Any:
    # A special token in the text, such as WikiText's <unk>, is never split, so teaches nothing.
    special = re.compile("|".join(map(re.escape, template.all_special_tokens)) or "$^")
    texts = (special.sub(" ", passage.decode()) for passage in sample.passages)
    # WordPiece spends two tokens on each character, so it gives up the rarest ones.
    limits = {"limit_alphabet": size // 3} if _kind(template) == "WordPiece" else {}
    too_small = UsageError(
        f"--vocab_size={size} has no room for every character that a {_kind(template)} "
        "vocabulary of this text needs. Choose a larger one."
    )
    try:
        tokenizer = template.train_new_from_iterator(texts, size, show_progress=False, **limits)
    except Exception as error:  # the tokenizers library raises plain Exception
        if "not large enough" in str(error):
            raise too_small from None
        raise
    if len(tokenizer) > size:
        raise too_small
    return tokenizer


def _kind(tokenizer: Any) -> str:
    return type(tokenizer.backend_tokenizer.model).__name__


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"

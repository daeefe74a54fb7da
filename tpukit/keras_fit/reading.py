"""Opens the input of `tpukit.dataset`. With a tokenizer, a `Job` reads it as it would to train."""

import atexit
import contextlib
import dataclasses
import json
import os
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

from tpukit.config import USUAL_LENGTH, Config
from tpukit.data import cache
from tpukit.data.manifest import Manifest, Records
from tpukit.data.preparing import Request, usable_chunks
from tpukit.errors import UsageError
from tpukit.hub.source import ModelSource
from tpukit.hub.tokenizer import load_tokenizer
from tpukit.jobs.job import Job
from tpukit.keras_fit.foreign import Foreign
from tpukit.keras_fit.prepared import Prepared
from tpukit.keras_fit.sources import Source, on_pod
from tpukit.models.heads import HEADS

FLAGS = (
    *("text_columns", "label_column", "feature_names", "encoding", "unlabelled", "skip_bad_rows"),
    *("doc_stride", "line_by_line", "mlm_probability", "whole_word_mask"),
    *("cache_dir", "output_dir"),
)
"""Those of `train` that bear on reading."""

_NO_LIMIT = 10**6  # a tokenizer that knows of no limit gives 1e30
_UNTIL_EXIT = contextlib.ExitStack()  # a dataset may be read until the process ends
atexit.register(_UNTIL_EXIT.close)

Flags = Mapping[str, Any]


def open_source(data: Any, tokenizer: Any, shuffle: bool, seed: int, flags: Flags) -> Source:
    """`flags` also holds `task`, `labels` and `max_seq_length`."""
    length = flags["max_seq_length"]
    if folder := cache.prepared_folder(data):
        flags = {**flags, "task": flags["task"] or Manifest.read(folder).settings["task"]}
    if tokenizer is not None:
        return _through_job(data, _job(tokenizer, flags), shuffle or bool(folder), seed)

    unused = [name for name in FLAGS if flags.get(name) and name != "cache_dir"]
    if unused or not isinstance(data, str):
        raise UsageError(f"{next(iter(unused), 'Data in memory')} needs tokenizer= too.")
    flags = {**flags, "max_seq_length": None}  # it only pads
    cache_dir = Config.from_options(**flags).cache_dir

    def readable(paths: list[str]) -> list[str]:
        """A pod's workers read the bucket themselves. One host works from a copy, if that fits."""
        return paths if on_pod() else cache.nearby_paths(paths, cache_dir)

    if not folder:
        return Foreign(data, readable, seed, length)
    records, task = Records.open(folder, folder), _job(None, flags).task
    if (made_for := records.manifest.settings["task"]) != task.name:
        raise UsageError(f"{folder} was prepared for {made_for}, and not for {task.name}.")
    return Prepared(dataclasses.replace(records, paths=readable(records.paths)), task, seed, length)


def _through_job(data: Any, job: Job, shuffled: bool, seed: int) -> Prepared:
    _UNTIL_EXIT.enter_context(job.cache)
    found, labelled = job.find("input_files", data), None
    if found.source:  # asked for as `train` asks, the records are the same entry of the cache
        first = next(usable_chunks(found.source, job.task, Request(False, None))[0], None)
        labelled = (first and first.labels is not None) or not job.task.needs_labels or None

    def prepared(shuffled: bool) -> Prepared:
        records = job.records(found, Request(shuffled, labelled), on_pod())
        ordered = (lambda: prepared(False)) if shuffled and found.source else None
        return Prepared(records, job.task, seed, job.config.data.max_seq_length, ordered)

    return prepared(shuffled)


def _job(tokenizer: Any, flags: Flags) -> Job:
    config = Config.from_options(**flags)
    if config.task.task not in (None, *HEADS):
        raise UsageError(f"task must be one of {', '.join(HEADS)}. Use tpukit.train for others.")
    if isinstance(tokenizer, str | os.PathLike):
        source = ModelSource(os.fspath(tokenizer), None, config.cache_dir, flag="tokenizer")
        if source.fetch("config.json"):
            return Job(Config.from_options(model=source.location, **flags))
        if (tokenizer := load_tokenizer(source)) is None:
            raise UsageError(f"{source} has no tokenizer.json and no vocabulary file.")
    elif tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError("tokenizer must be one of transformers' fast ones, or a model's name.")
    job = Job(Config.from_options(model=_model_for(tokenizer, flags["max_seq_length"]), **flags))
    job.tokenizer = tokenizer
    return job


def _model_for(tokenizer: Any, length: int | None) -> str:
    """A job reads only the limits of its model, so for a bare tokenizer a config is made up."""
    config: dict[str, Any] = {"model_type": "bert"}
    if tokenizer is not None:
        own = tokenizer.model_max_length
        config["max_position_embeddings"] = length or (own if own < _NO_LIMIT else USUAL_LENGTH)
        config.update(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
    folder = _UNTIL_EXIT.enter_context(tempfile.TemporaryDirectory())
    pathlib.Path(folder, "config.json").write_text(json.dumps(config))
    return folder

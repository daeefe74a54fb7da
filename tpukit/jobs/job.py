"""What every command starts from: the model's config and tokenizer, the task, and its inputs."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

from tpukit import options, storage
from tpukit.config import Config
from tpukit.console import count, say
from tpukit.data import cache, ledger
from tpukit.data.chunk import SEARCH_FORMS, Columns
from tpukit.data.manifest import SKIPPED, Manifest, Records
from tpukit.data.preparing import Request, remembered_columns, usable_chunks
from tpukit.data.readers import Source, beir, open_source
from tpukit.data.readers.columns import GRADE, as_flags
from tpukit.data.tokenizing import Tokenizing
from tpukit.devices.table import Accelerator
from tpukit.errors import UsageError
from tpukit.hub import export, sentence_transformers
from tpukit.hub.layouts import read_spec
from tpukit.hub.source import ModelSource
from tpukit.hub.tokenizer import load_tokenizer
from tpukit.models import heads
from tpukit.models.heads.modules import Modules
from tpukit.planner.search import Planner
from tpukit.tasks import Task, remembered, task_class


@dataclasses.dataclass(frozen=True)
class Input:
    """Data that has been found but not yet read: a prepared folder, or else a source."""

    flag: str
    folder: str | None
    source: Source | None
    columns: Columns
    corpus: Source | None = None  # more documents for its queries to search


class Job:
    """With `trained`, the task, length and columns default to those the model was trained with."""

    def __init__(self, config: Config, trained: bool = False, predicting: bool = False) -> None:
        model = config.model
        self.source = ModelSource(config.require("model"), model.revision, config.cache_dir)
        self.cache = cache.Cache(config.cache_dir)
        self._overrides = options.split_pairs(model.config_overrides)
        self._spec = read_spec(self.source, self._overrides)
        self._predicting = predicting
        self._notes = export.trained_with(self._spec.config) if trained else {}
        self.config = remembered.recalled(config, self._notes)
        name = self.config.task.task or self._implied_task(trained)
        self.task_class = task_class(name, self.config.task.doc_stride)
        head = self.task_class.head_class
        if head in (heads.Embedder, heads.Reranker):
            modules = sentence_transformers.read(self.source, self._spec, head is heads.Embedder)
            self._spec = self._spec.from_config({**self._spec.config, **modules.as_config()})

    def _implied_task(self, trained: bool) -> str:
        spec, model = self._spec, self.config.model
        may_keep = heads.Reranker.is_in(spec) and not model.ignore_mismatched_sizes
        if may_keep and sentence_transformers.is_reranker(self.source, spec):
            return "reranking"
        if not trained:
            return "classification"
        head = heads.implied(spec)
        embeds = not head.is_in(spec) and sentence_transformers.is_embedder(self.source)
        return "embedding" if embeds else head.task

    @functools.cached_property
    def tokenizer(self) -> Any | None:
        location = self.config.model.tokenizer
        if location is None:
            return load_tokenizer(self.source)
        source = ModelSource(location, None, self.config.cache_dir, flag="tokenizer")
        tokenizer = load_tokenizer(source, self._spec.config["model_type"])
        if tokenizer is None:
            raise UsageError(f"{source} has no tokenizer.json and no vocabulary file.")
        own = None if self.config.model.from_scratch else load_tokenizer(self.source)
        if own is not None and not own.get_vocab().items() <= tokenizer.get_vocab().items():
            raise UsageError(
                f"{source} has another vocabulary than the one that {self.source} learned. "
                "To train new weights for it, add --from_scratch."
            )
        return tokenizer

    @functools.cached_property
    def task(self) -> Task:
        """The task as far as it is known. A command puts a settled one in its place."""
        return self.task_with(self.tokenizer)

    def task_with(self, tokenizer: Any | None) -> Task:
        spec = self._spec
        if self.config.model.from_scratch and tokenizer is not None:
            spec = spec.for_tokenizer(tokenizer, keep_size="vocab_size" in self._overrides)
        length = self.config.data.max_seq_length or Modules.of_config(spec.config).max_seq_length
        return self.task_class.of(
            self.config, Tokenizing(tokenizer, spec, length), self._predicting
        )

    def find(self, flag: str, data: Any = None, split: str = "train") -> Input:
        """Quickly checks that the data of `flag`, or `data` in memory, is there and readable."""
        if data is None:
            data = self.config.require(flag)
        elif self.config.options()[flag]:
            raise UsageError(f"Give {flag} or data in memory, not both.")
        asked, saved = self.config.data, self._notes.get("columns")
        columns = Columns(
            text=asked.text_columns,
            label=asked.label_column,
            feature_names=tuple(options.split_pairs(asked.feature_names).items()),
            form=self.task_class.label_form,
            remembered=remembered_columns(saved, self.task_class.label_form) if saved else None,
            labelled=not self._predicting,
            encoding=asked.encoding,
            unlabelled=asked.unlabelled,
            skip_bad_rows=asked.skip_bad_rows,
            kept=self.config.files.keep_columns,
        )
        own_split = {"validation_files": "validation", "test_files": "test"}.get(flag, split)
        if columns.form in SEARCH_FORMS and (judged := beir.find(data, columns, own_split)):
            data = judged.qrels
        folder = cache.prepared_folder(data)
        source = None if folder else open_source(data, columns, split)
        return Input(flag, folder, source, columns, self._corpus(data, columns, split))

    def _corpus(self, data: Any, columns: Columns, split: str) -> Source | None:
        """That of --corpus_files, or else the one that BEIR's judgements are about."""
        files = self.config.data.corpus_files
        if columns.form != "search" or not columns.labelled:
            return None
        if files and storage.exists(beir.file_in(files, "corpus")):
            files = beir.file_in(files, "corpus")
        if not files and (judged := beir.find(data, columns, split)):
            files = judged.corpus
        reading = {"encoding": columns.encoding, "skip_bad_rows": columns.skip_bad_rows}
        asked = Columns(form="corpus", labelled=False, **reading)  # type: ignore[arg-type]
        return open_source(files, asked) if files else None

    def records(self, found: Input, request: Request, on_pod: bool = False) -> Records:
        cache_dir = self.config.cache_dir
        if on_pod and not storage.is_remote(cache_dir):
            cache_dir = storage.join(self.config.output.output_dir or "", "cache")
        if on_pod and not storage.is_remote(found.folder or cache_dir):
            raise UsageError(
                "A pod's workers read records from a bucket. Put --output_dir or --cache_dir, and "
                "any prepared folder, on gs://."
            )
        if request.labelled and not self.task.needs_labels:
            request = dataclasses.replace(request, labelled=None)
        if request.shuffled:
            self._warn_if_spoiling()
        task, corpus = self.task, None if request.shuffled else found.corpus
        if corpus:
            task = dataclasses.replace(task, corpus=corpus)  # type: ignore[call-arg]
        if found.source:
            for_pod = cache_dir if on_pod else None
            records = self.cache.records(found.source, found.columns, task, request, for_pod)
        elif not request.shuffled and (task.predicting or task.needs_order or corpus):
            raise UsageError(
                f"The records in {found.folder} are shuffled, and this needs examples in their "
                "order. Give the files that they were prepared from."
            )
        else:
            records = cache.open_prepared(found.folder or "", self.task, request)
            self.task.check_prepared(records.name, records.manifest)
            if not request.shuffled and records.manifest.columns["label"] == GRADE:
                raise UsageError(
                    f"{found.folder} lacks its corpus. Give the file in qrels/ itself."
                )
        say(describe_records(records.name, records.manifest))
        if found.source and found.columns.skip_bad_rows:
            self._save_skipped(found, records)
        return records if on_pod else self.cache.nearby(records)

    def _warn_if_spoiling(self) -> None:
        changes = self.task.name != "embedding" and not self.config.model.from_scratch
        if changes and sentence_transformers.is_embedder(self.source):
            say(
                f"Warning    {self.source.location} is an embedding model, and after training for "
                f"{self.task.name} it will not be one. To keep it so, use --task=embedding."
            )

    def places(self, found: Input) -> Iterator[dict[str, Any]]:
        """The `file`, `row` and `kept` cells of each example that `predict` answers, in order."""
        assert found.source is not None
        in_memory = not self.config.options()[found.flag]
        chunks, _ = usable_chunks(found.source, self.task, Request(False, labelled=False))
        for chunk in chunks:
            for index, place in enumerate(map(chunk.place_of, chunk.numbers)):
                if chunk.kept:
                    place["kept"] = {name: cells[index] for name, cells in chunk.kept.items()}
                yield {**place, "file": None} if in_memory else place

    def _save_skipped(self, found: Input, records: Records) -> None:
        """Copies the list of skipped rows from the cache to where the user's results go."""
        rows = storage.read_bytes(storage.join(os.path.dirname(records.paths[0]), SKIPPED))
        beside = os.path.dirname(self.config.files.output_file or "")
        folder = beside or self.config.output.output_dir or "."
        path = storage.join(folder, f"skipped_{found.flag.removesuffix('_files')}_rows.jsonl")
        if rows or storage.exists(path):
            storage.write_bytes(path, rows)
            say(f"Skipped    {count(len(rows.splitlines()), 'row')}, listed in {path}")

    def notes(self, manifest: Manifest) -> dict[str, Any]:
        """What an export remembers of its training, as defaults for `evaluate` and `predict`."""
        return remembered.notes_of(self.config, manifest)

    def planner(self, manifest: Manifest, device: Accelerator) -> Planner:
        workload = self.task.workload(manifest.lengths, manifest.positions)
        workload = dataclasses.replace(workload, complete=True)
        batch_size = min(self.config.maths.batch_size, manifest.examples)
        return Planner(self.task.architecture, workload, device, batch_size, self.config.mechanics)


def describe_records(name: str, manifest: Manifest) -> str:
    """How the input was read, and what became of each row."""
    tokens = sum(length * number for length, number in manifest.lengths.items())
    texts = sum(manifest.lengths.values())
    several = (
        f" in {texts:,} windows" if "pooled" in manifest.settings else f" with {texts:,} texts"
    )
    sizes = (
        f"{count(manifest.examples, 'example')}{several * (texts != manifest.examples)}, "
        f"{tokens / texts:.0f} tokens on average and {max(manifest.lengths)} at most"
    )
    counts = [
        f"{manifest.counts.get('truncated', 0):,} truncated",
        *ledger.describe(manifest.counts),
    ]
    columns = remembered_columns(manifest.columns)
    lines = [
        f"Data       {name}: {'; '.join([sizes, *counts])}",
        f"Columns    {'each file is an example' if columns.by_file else as_flags(columns)}",
    ]
    if manifest.labels and manifest.labels.names:
        lines.append(f"Labels     {manifest.labels.describe()}")
    return "\n".join(lines)

"""The data that a model is scored on: finding it, and tracing a score back to its rows."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tpukit.data import sampling
from tpukit.data.chunk import Chunk
from tpukit.data.duplicates import Keys, Overlap
from tpukit.data.manifest import Records
from tpukit.data.preparing import Request, usable_chunks
from tpukit.data.readers import Source
from tpukit.data.split import Side, Split
from tpukit.errors import TpukitError, UsageError
from tpukit.jobs.job import Input, Job
from tpukit.runs.run_folder import read_record
from tpukit.tasks.base import Task

VALIDATION, TEST = "validation", "test"
INPUT_FLAGS = ("train_files", "validation_files", "test_files", "corpus_files")
_UNITS = {"answers": "context", "pairs": "query", "search": "query"}  # by the form of the labels


def find_inputs(
    job: Job, train_data: Any, validation_data: Any, test_data: Any
) -> tuple[Input, dict[str, Input]]:
    """The training data, and by their roles, the sets to score on. The first steers the run."""
    asked = job.config.data
    train, others = job.find("train_files", train_data), {}
    has_own_validation = validation_data is not None or asked.validation_files is not None
    if asked.validation_split:
        if has_own_validation:
            raise UsageError("Give validation_data or validation_split, not both.")
        train, others[VALIDATION] = _split(
            job, train, asked.validation_split, job.config.maths.seed
        )
    elif has_own_validation:
        others[VALIDATION] = job.find("validation_files", validation_data, "validation")
    if test_data is not None or asked.test_files is not None:
        split = "test" if has_own_validation else "validation"
        others[TEST] = job.find("test_files", test_data, split)
    return train, others


def find_to_evaluate(job: Job, data: Any) -> Input:
    """The test data. Without any, a run's flags mean its validation data."""
    asked = job.config.data
    if data is None and asked.test_files is None:
        if asked.validation_files:
            return job.find("validation_files", None, "validation")
        if asked.validation_split:
            return _as_held_out(job)
    return job.find("test_files", data, "test" if asked.validation_files else "validation")


def _as_held_out(job: Job) -> Input:
    """The very rows that the model's run held out. Any other draw would have rows that it saw."""
    run = None if job.source.on_hub else read_record(job.source.location)
    if not run or not run["noted"].get("split"):
        raise UsageError(
            f"{job.source} is not the folder of a run with --validation_split, so no rows are "
            "known to have been held out from it. Give --test_files."
        )
    share, seed = run["maths"]["validation_split"], run["maths"]["seed"]
    _, found = _split(job, job.find("train_files"), share, seed)
    if not found.source or found.source.fingerprint() != run["noted"]["split"]:
        raise UsageError(
            "--train_files, or --skip_bad_rows, is not as it was when this model was trained, so "
            "the rows that were held out cannot be found again. Give them as they were, or give "
            "--test_files."
        )
    return found


def _split(job: Job, found: Input, share: float, seed: int) -> tuple[Input, Input]:
    if found.source is None:
        raise UsageError(
            f"--validation_split parts rows by their texts, and {found.folder} holds only records. "
            "Give the files that it was prepared from, or give --validation_files."
        )
    keys = Keys(job.task.tokenizing, seed)
    split = Split(found.source, job.task, keys, share)
    unlisted = dataclasses.replace(found.columns, skip_bad_rows=False)  # training lists those rows
    return (
        dataclasses.replace(found, source=Side(split, held_out=False)),
        dataclasses.replace(found, source=Side(split, held_out=True), columns=unlisted),
    )


@dataclasses.dataclass(frozen=True)
class Row:
    file: str
    number: int
    texts: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """Records to score on, and the input that they came from.

    Attributes:
        source: None for a prepared folder.
        fingerprint: The source's, when the records were made. None if they were only just made.
    """

    role: str
    source: Source | None
    request: Request
    records: Records
    fingerprint: str | None = None
    overlap: Overlap | None = None

    def compared_with(self, task: Task, source: Source | None, records: Records) -> "HeldOut":
        """With its overlap with this training data: by text, or where either has none, by ids."""
        unit = "text" if records.manifest.labels else _UNITS.get(task.label_form, "text")
        if isinstance(self.source, Side):  # A split parts no rows that share a key.
            return dataclasses.replace(self, overlap=Overlap(0, self.records.examples, unit=unit))
        keys = Keys(task.tokenizing)
        are_texts = all(each.manifest.columns["text"] for each in (records, self.records))
        if source and self.source and are_texts:
            own = np.concatenate(list(map(keys.of_chunk, self._chunks(task))))
            own = own[self._chosen(len(own))] if self.request.limit else own
            training: Iterator[np.ndarray] = map(
                keys.of_chunk, _usable(source, task, shuffled=True)
            )
        else:
            own = np.concatenate(list(keys.of_records(self.records)))
            training, unit = keys.of_records(records), "text"
        return dataclasses.replace(self, overlap=keys.overlap(own, training, unit))

    def rows(self, task: Task, indices: Collection[int]) -> dict[int, Row]:
        """The rows of these scored inputs, or none if the input is no longer as it was."""
        if not indices or not self._is_unchanged():
            return {}
        chosen = self._chosen(sum(map(len, self._chunks(task)))) if self.request.limit else None
        wanted = sorted(((chosen[i] if chosen else i, i) for i in indices), reverse=True)
        rows, start = {}, 0
        for chunk in self._chunks(task):
            while wanted and wanted[-1][0] < start + len(chunk):
                at, index = wanted.pop()
                place = chunk.place_of(chunk.numbers[at - start])
                texts = tuple(_as_text(column[at - start]) for column in chunk.texts)
                rows[index] = Row(place["file"], place["row"], texts)
            if not wanted:
                break
            start += len(chunk)
        return rows

    def _is_unchanged(self) -> bool:
        try:
            return self.source is not None and (
                self.fingerprint is None or self.fingerprint == self.source.fingerprint()
            )
        except TpukitError:  # It has been moved.
            return False

    def _chunks(self, task: Task) -> Iterator[Chunk]:
        assert self.source is not None
        return _usable(self.source, task, shuffled=False)

    def _chosen(self, total: int) -> Sequence[int]:
        size = min(self.request.limit or total, total)
        return sampling.spread(total, size) if self.request.spread else range(size)


def _usable(source: Source, task: Task, shuffled: bool) -> Iterator[Chunk]:
    return usable_chunks(source, task, Request(shuffled, labelled=None))[0]


def _as_text(text: str | Sequence[str]) -> str:
    return text if isinstance(text, str) else " ".join(text)

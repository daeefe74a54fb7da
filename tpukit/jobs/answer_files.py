"""Writes answers in the format that a file's name asks for, in flat memory."""

import contextlib
import csv
import functools
import json
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from tpukit import storage
from tpukit.console import say
from tpukit.errors import UsageError
from tpukit.jobs.answers import Answer, apart

_BATCH_BYTES = 2**23  # of pickled answers, which make one of Parquet's row groups
_INFINITIES = {"Infinity": "inf", "-Infinity": "-inf"}
_NOT_WRITTEN = (".xlsx", ".xls", ".npz", ".gz", ".zip")
# What a spreadsheet would evaluate, by OWASP's list. A sign that starts a number is harmless.
_FORMULA = re.compile(r"[\t\r]|\s*[=+@\uff1d\uff0b\uff0d\uff20-].", re.DOTALL)
_NUMBER = re.compile(r" *[+-][.,]?\d[\d.,]*(e[+-]?\d+)?%? *", re.IGNORECASE | re.ASCII)


class _NotChiefError(Exception):
    pass


def saving(
    path: str, answers: Iterable[Answer], is_chief: Callable[[], bool] = lambda: True
) -> Iterator[Answer]:
    """Yields `answers` on. After the last one, the first host puts the file in its place."""
    suffix = suffix_of(path)
    if suffix in _NOT_WRITTEN:
        raise UsageError(
            f"--output_file={path}: tpukit writes no {suffix} files. End the name in .jsonl, "
            f"{', '.join(_WRITERS)}. A spreadsheet opens the .csv."
        )
    with (
        contextlib.suppress(_NotChiefError),
        storage.writing(path) as temporary,
        tempfile.TemporaryFile(dir=os.path.dirname(temporary)) as file,
    ):
        spool = _Spool(file)
        for answer in answers:
            spool.add(_numbers(answer) if suffix == ".npy" else answer)
            yield answer
        if not is_chief():
            raise _NotChiefError
        _WRITERS.get(suffix, _write_json_lines)(temporary, spool)
    if is_chief():
        say(f"Saved      {path}")


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def as_json(value: Any, ascii_only: bool = False) -> str:
    """A date, an infinity or whatever else JSON has no type for is written as text. NaN is null."""
    try:
        return json.dumps(value, ensure_ascii=ascii_only, default=str, allow_nan=False)
    except ValueError:
        legal = json.loads(json.dumps(value, default=str), parse_constant=_INFINITIES.get)
        return json.dumps(legal, ensure_ascii=ascii_only)


class _Spool:
    """Answers on disk, as a table's columns and their types are known only from all of them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0

    def add(self, answer: Any) -> None:
        pickle.dump(answer, self._file)
        self._size += 1

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._size))

    def batches(self) -> Iterator[list[Any]]:
        batch, start = [], 0
        for answer in self:
            batch.append(answer)
            if self._file.tell() - start > _BATCH_BYTES:
                yield batch
                batch, start = [], self._file.tell()
        if batch:
            yield batch


def _write_json_lines(path: str, answers: _Spool) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(as_json(answer) + "\n" for answer in answers)


def _write_delimited(path: str, answers: _Spool, delimiter: str) -> None:
    names = list({name: None for answer in answers for name in _flat(answer)})
    with open(path, "w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, names))
        writer.writerows(map(_cell, map(_flat(answer).get, names)) for answer in answers)


def _flat(answer: Answer) -> Answer:
    """With a column for each class's probability, or two for each of the `top`."""
    last = next(reversed(answer))  # a kept column may have either name, but comes earlier
    if last == "probabilities":
        spread = {f"probability_{name}": chance for name, chance in answer[last].items()}
    elif last == "top":
        spread = {}
        for rank, each in enumerate(answer[last], 1):
            spread[f"top_{rank}"], spread[f"top_{rank}_probability"] = each.values()
    else:
        return answer
    return {**apart({k: v for k, v in answer.items() if k != last}, spread), **spread}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return as_json(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _write_parquet(path: str, answers: _Spool) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    types: dict[str, Any] = {}

    def column(batch: list[Answer], name: str, kind: Any = None) -> Any:
        return pa.array([answer.get(name) for answer in batch], kind)

    try:
        for batch in answers.batches():
            for name in {name: None for answer in batch for name in answer}:
                both = types.get(name, pa.null()), column(batch, name).type
                schemas = [pa.schema({name: kind}) for kind in both]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        name = ", ".join(types)  # the writer's own message says which
        with pyarrow.parquet.ParquetWriter(path, pa.schema(types)) as writer:
            for batch in answers.batches():
                columns = {}
                for name, kind in types.items():
                    columns[name] = column(batch, name, kind)
                writer.write_table(pa.table(columns))
    except (pa.ArrowException, OverflowError) as error:
        raise UsageError(
            f"Parquet has no one type for the values of {name!r}: {error}. "
            "Write .jsonl or .csv, or leave it out of --keep_columns."
        ) from None


def _numbers(answer: Answer) -> np.ndarray:
    """Checked as they come, so that the wrong task fails at its first answer."""
    numbers = np.asarray(answer.get("prediction"))
    if numbers.dtype.kind != "f" or not numbers.size:
        raise UsageError(
            "A .npy file holds vectors or numbers, and this model's answers are neither. End "
            "--output_file in .jsonl, .csv or .parquet."
        )
    return numbers.astype("<f4")


def _write_array(path: str, rows: _Spool) -> None:
    shape = (len(rows), *next(iter(rows), np.zeros(())).shape)
    with open(path, "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(row.tobytes() for row in rows)


_WRITERS: dict[str, Callable[[str, _Spool], None]] = {
    ".csv": functools.partial(_write_delimited, delimiter=","),
    ".tsv": functools.partial(_write_delimited, delimiter="\t"),
    ".parquet": _write_parquet,
    ".npy": _write_array,
}

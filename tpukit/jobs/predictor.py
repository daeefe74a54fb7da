"""`tpukit.load`: a trained model that stays in memory, and answers whenever it is called."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpukit import console, engines
from tpukit.config import Config, Mechanics
from tpukit.data.chunk import Columns
from tpukit.data.ledger import Ledger
from tpukit.data.readers.chunking import ChunkReader
from tpukit.data.readers.columns import select
from tpukit.data.readers.memory import memory_table
from tpukit.data.readers.table import Table
from tpukit.devices import backends, host
from tpukit.errors import UsageError
from tpukit.hub import export
from tpukit.jobs import answers
from tpukit.jobs.answers import Answer
from tpukit.jobs.trained import load_network, settle_task, trained_job

FLAGS = (
    *("model", "revision", "tokenizer", "task", "labels", "max_seq_length", "doc_stride"),
    *("may_abstain", "max_answer_length", "text_columns", "feature_names", "keep_columns", "top_k"),
    *("prompt", "query_prompt", "document_prompt", "truncate_dim"),
    *("cache_dir", "backend", "device", "precision"),
)
_INPUT = "the input"
_TEXTS = {"answers": 2, "pairs": 2, "search": 1, "none": 0}  # in an example; 0 is either


class Predictor:
    """A trained model. Call it, from any number of threads, for the answers of `tpukit.predict`.

    One text, a pair of texts, or a dict of one row's values, gives one answer. A list or a Series
    of those, or a table, gives a list. A pair is a tuple, or two arguments.
    """

    def __init__(self, config: Config) -> None:
        for name in sorted(config.given.difference(FLAGS)):
            raise UsageError(f"tpukit.load does not take {name}. It takes {', '.join(FLAGS)}.")
        with console.silence():
            self._job = job = trained_job(config, predicting=True)
            settle_task(job)
            answers.check_flags(job.task)
            self._tags = job.task.label_form == "tags"
            self._asked = job.find("input_files", {}).columns
            mechanics = _without_compiling(config.mechanics)
            engine, asked = engines.connect(mechanics).first_device(), mechanics.precision
            from tpukit.training.answering import Answering

            precision = engine.accelerator.precision if asked == "auto" else asked
            network = load_network(job, precision, engine.scope, engine.loading)
            self._model = Answering(engine, network, job.task)

    def __repr__(self) -> str:
        return f"<tpukit model {self._job.source.location}: {self._job.task.describe()}>"

    def __call__(self, data: Any, second: Any = None, /) -> Any:
        is_pair = isinstance(data, tuple) and [isinstance(x, str) for x in data] == [True, True]
        if self._tags and (is_pair or second is not None):
            raise UsageError("A tagger takes one text, and not a pair. Give several in a list.")
        if second is not None:
            return self(_paired(data, second))
        if is_pair or isinstance(data, str):
            return self([data])[0]
        if self._is_row(data):
            return self([dict(data)])[0]
        if _is_table(data):
            table = memory_table(data)
            return self._answers(table, self._select(table.source, table.names))
        return self._of_items(items) if (items := _items(data)) else []

    def _of_items(self, items: Sequence[Any]) -> list[Answer]:
        if all(isinstance(item, Mapping) for item in items):
            columns = self._select(_INPUT, list({str(x): None for item in items for x in item}))
            rows = [{str(name): value for name, value in item.items()} for item in items]
            for number, row in enumerate(rows, 1):
                for name in set(columns.text).difference(row):
                    raise UsageError(f"Item {number:,} of {_INPUT} has no {name!r}.")
            cells: Mapping = {name: [row.get(name) for row in rows] for name in columns.names}
        else:
            cells = self._columns(items)
            columns = Columns(tuple(cells), form="tags" if self._tags else "class")
        return self._answers(dataclasses.replace(memory_table(cells), source=_INPUT), columns)

    def _select(self, source: str, names: Sequence[str]) -> Columns:
        return select(source, names, self._asked)

    def _is_row(self, data: Any) -> bool:
        if isinstance(data, Mapping):  # a table's column is never one text, or one text's words
            words = [data[x] for x in ("tokens", "words") if self._tags and x in data]
            firsts = [next(iter(each), None) for each in words]
            return any(isinstance(value, str) for value in (*data.values(), *firsts))
        if hasattr(data, "notna") and not _is_table(data) and data.index.inferred_type == "string":
            with contextlib.suppress(UsageError):  # a Series whose index names no column of text
                return bool(self._select(_INPUT, list(data.index)))
        return False

    def _answers(self, table: Table, columns: Columns) -> list[Answer]:
        """One for each row, even where a file's rows would be taken for the words of a sentence."""
        task = self._job.task
        ledger = Ledger(task.faults)
        chunks = list(filter(None, map(ledger.sift, ChunkReader(()).read(table, columns))))
        ledger.end_input(table.source)
        records = (
            dict(zip(examples, row, strict=True))
            for examples in task.encode(chunks, None, Counter())
            for row in zip(*examples.values(), strict=True)
        )
        kept = (
            {"kept": {name: cells[index] for name, cells in chunk.kept.items()}}
            for chunk in chunks
            for index in range(len(chunk))
        )
        decoded = answers.decoded(task, task.scored_by(self._model.scored, records))
        return [answers.placed(*each) for each in zip(kept, decoded, strict=True)]

    def _columns(self, items: Sequence[Any]) -> dict[str, Sequence[Any]]:
        task = self._job.task
        several = [isinstance(item, tuple | list | np.ndarray) for item in items]
        if self._tags:  # a list is the words of one text
            return {"text": items}
        if any(several) and not (all(several) and all(len(item) == 2 for item in items)):
            raise UsageError("Give a text for each example, or for each a pair of texts.")
        trained = (export.trained_with(task.spec.config).get("columns") or {}).get("text", ())
        if (wanted := _TEXTS.get(task.label_form, len(trained))) not in (0, 1 + any(several)):
            form = "a pair of texts, as a tuple" if wanted > 1 else "one text, and not a pair"
            raise UsageError(f"This {task.name} model takes {form}. Give several in a list.")
        if not any(several):
            return {"text": items}
        return dict(zip(("text", "text_pair"), zip(*items, strict=True), strict=True))


def _without_compiling(mechanics: Mechanics) -> Mechanics:
    """TensorFlow can run a graph of any shape on a TPU's host, and not on the TPU."""
    on_tpu = host.kind_of(mechanics.device, None) == "tpu"
    if not on_tpu or backends.settle(mechanics) == "jax":
        return mechanics
    if mechanics.device == "tpu":
        raise UsageError("tpukit.load needs JAX for a TPU. With TensorFlow, use tpukit.predict.")
    return dataclasses.replace(mechanics, device="cpu")


def _is_table(data: Any) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "columns") or hasattr(data, "with_format")


def _items(data: Any) -> Sequence[Any]:
    if hasattr(data, "notna"):  # a Series has several ways to say that a value is missing
        return data.astype(object).where(data.notna(), None).tolist()
    if isinstance(data, bytes) or not isinstance(data, Sequence | Iterator | np.ndarray):
        raise UsageError(
            f"Cannot read examples from a value of type {type(data).__name__}. Give a text, a "
            "pair, a list or a Series of those, or a table."
        )
    return list(data)


def _paired(first: Any, second: Any) -> Any:
    """One text may go with each of many, as a query does with its passages."""
    if isinstance(first, str) and isinstance(second, str):
        return first, second
    sizes, sides = set(), []
    for side in (first, second):
        sides.append(side if isinstance(side, str) else _items(side))
        sizes |= set() if isinstance(side, str) else {len(sides[-1])}
    if len(sizes) > 1:
        raise UsageError(f"The two lists must be of one length, not {min(sizes)} and {max(sizes)}.")
    size = sizes.pop()
    return list(zip(*([x] * size if isinstance(x, str) else x for x in sides), strict=True))

"""Data that is already in Python: a DataFrame, a dict of columns or a Hugging Face Dataset."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpukit.data.readers.arrow import arrow_table
from tpukit.data.readers.header import listed
from tpukit.data.readers.table import CHUNK_EXAMPLES, Row, Table
from tpukit.errors import UsageError


def memory_table(data: Any) -> Table:
    """Recognises `data` by what it can do, so that neither pandas nor datasets is imported."""
    source = f"the {type(data).__name__}"
    if isinstance(data, Mapping) and hasattr(data, "with_format"):
        raise UsageError(f"Pass one split of {source}. It has {listed(list(map(str, data)))}.")
    if hasattr(data, "with_format") and data.column_names:
        batches = data.with_format("arrow").iter
        return arrow_table(source, data.features.arrow_schema, lambda _: batches(CHUNK_EXAMPLES))
    if isinstance(data, Mapping) or (hasattr(data, "iloc") and hasattr(data, "columns")):
        return _column_table(source, [(str(name), column) for name, column in data.items()])
    raise UsageError(
        f"Cannot read examples from {source}. Pass file names, a DataFrame, a dict of columns "
        "or a Hugging Face Dataset."
    )


def _column_table(source: str, items: Sequence[tuple[str, Any]]) -> Table:
    columns = dict(items)

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        lengths = {name: _length(source, name, columns[name]) for name in wanted}
        if len(set(lengths.values())) > 1:
            raise UsageError(f"The columns of {source} must be of one length, but are {lengths}.")
        for start in range(0, lengths[wanted[0]], CHUNK_EXAMPLES):
            part = slice(start, start + CHUNK_EXAMPLES)
            values = [_values(columns[name], part) for name in wanted]
            yield from enumerate(zip(*values, strict=True), start + 1)

    return Table(source, "row", [name for name, _ in items], rows)


def _length(source: str, name: str, column: Any) -> int:
    is_list = isinstance(column, Sequence) and not isinstance(column, str | bytes)
    if not is_list and not getattr(column, "shape", ()):
        raise UsageError(
            f"{name!r} of {source} must be a list with a value for each example, "
            f"not of type {type(column).__name__}."
        )
    return len(column)


def _values(column: Any, part: slice) -> Any:
    if hasattr(column, "iloc"):
        series = column.iloc[part]
        return series.astype(object).where(series.notna(), None).tolist()
    if isinstance(column, Sequence):
        return column[part]
    array = np.asarray(column[part])
    return array.tolist() if array.ndim == 1 else array

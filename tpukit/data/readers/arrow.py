"""Parquet files, and the Arrow batches that they and Hugging Face Datasets are read in."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tpukit import storage
from tpukit.data.chunk import Columns
from tpukit.data.readers import streams
from tpukit.data.readers.table import CHUNK_EXAMPLES, CHUNK_SIZE, Row, Table
from tpukit.models.spec import IGNORED


def read_parquet(path: str, asked: Columns) -> Table:
    def batches(wanted: Sequence[str]) -> Iterator[Any]:
        with _open(path) as file:
            yield from file.iter_batches(
                _batch_size(file.metadata), columns=wanted, use_threads=False
            )

    with _open(path) as file:
        return arrow_table(path, file.schema_arrow, batches)


def arrow_table(
    source: str, schema: Any, batches: Callable[[Sequence[str]], Iterable[Any]]
) -> Table:
    """Keeps the names that Hugging Face's datasets noted for a `ClassLabel`, or a list of them."""
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes, in_lists = {}, {}
    for column, feature in (notes.get("info", {}).get("features") or {}).items():
        match feature:
            case {"_type": "ClassLabel", "names": names}:
                classes[column] = names
            case {"feature": {"_type": "ClassLabel", "names": names}} | [
                {"_type": "ClassLabel", "names": names}
            ]:
                in_lists[column] = {-1: IGNORED, **dict(enumerate(names))}

    def cells(batch: Any, name: str) -> list[Any]:
        if name not in in_lists:
            return _values(batch.column(name))
        rows = batch.column(name).to_pylist()
        return [row and list(map(in_lists[name].get, row, row)) for row in rows]

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        done = 0
        for batch in batches(wanted):
            yield from enumerate(zip(*(cells(batch, n) for n in wanted), strict=True), done + 1)
            done += batch.num_rows

    return Table(source, "row", schema.names, rows, classes)


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    import pyarrow.parquet

    with storage.open_read(path) as stream:
        gzipped = streams.is_gzip(stream)
    with streams.open_bytes(path) as stream, contextlib.ExitStack() as stack:
        if gzipped:  # Parquet is read from its end, and gzip from its start.
            stream = stack.enter_context(streams.spooled(stream))
        with _blamed_on(path):
            # With a buffer, a row group is read a page at a time, however large it is.
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK_SIZE, pre_buffer=False)


def _values(column: Any) -> list[Any]:
    import pyarrow

    # NumPy would turn whole numbers into floats, to have a NaN, and times into whole numbers.
    if column.null_count or pyarrow.types.is_temporal(column.type):
        return column.to_pylist()
    return column.to_numpy(zero_copy_only=False).tolist()


def _batch_size(metadata: Any) -> int:
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    return max(1, min(CHUNK_EXAMPLES, CHUNK_SIZE * metadata.num_rows // max(size, 1)))


@contextlib.contextmanager
def _blamed_on(path: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        # Arrow reports a damaged page as a bare OSError; a failing disk or bucket says more.
        if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
            raise
        raise streams.corrupt(path, " ".join(str(error).split())) from None

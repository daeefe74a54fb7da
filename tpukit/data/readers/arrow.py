"""Parquet files, and the Arrow batches that they and Hugging Face Datasets are read in."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tpukit import storage
from tpukit.data.chunk import Columns
from tpukit.data.readers import streams
from tpukit.data.readers.table import CHUNK_EXAMPLES, CHUNK_SIZE, Row, Table


@contextlib.contextmanager
def open_parquet(path: str, asked: Columns) -> Iterator[Table]:
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        stream: Any = stack.enter_context(storage.open_read(path))
        if streams.is_gzipped(stream):  # Parquet is read from its end, and gzip from its start.
            unzipped = stack.enter_context(streams.open_bytes(path))
            stream = stack.enter_context(streams.spooled(unzipped))
        with _blamed_on(path):
            # With a buffer, a row group is read a page at a time, however large it is.
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK_SIZE, pre_buffer=False)

        def rows(wanted: Sequence[str]) -> Iterator[Row]:
            with _blamed_on(path):
                batches = file.iter_batches(
                    _batch_size(file.metadata), columns=wanted, use_threads=False
                )
                yield from arrow_rows(batches, wanted)

        yield Table(path, "row", file.schema_arrow.names, rows, classes_in(file.schema_arrow))


def arrow_rows(batches: Iterable[Any], wanted: Sequence[str]) -> Iterator[Row]:
    done = 0
    for batch in batches:
        columns = [_values(batch.column(name)) for name in wanted]
        yield from enumerate(zip(*columns, strict=True), done + 1)
        done += batch.num_rows


def classes_in(schema: Any) -> dict[str, list[str]]:
    """The names that Hugging Face's datasets noted for each column of lists of class ids."""
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes = {}
    for column, feature in (notes.get("info", {}).get("features") or {}).items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature")
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            classes[column] = item["names"]
    return classes


def _values(column: Any) -> list[Any]:
    if column.null_count:  # NumPy would turn whole numbers into floats, to have a NaN.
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

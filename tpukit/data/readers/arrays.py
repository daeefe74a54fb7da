"""NumPy's .npy and .npz, read a slice at a time: a memory map would stay resident."""

import contextlib
import dataclasses
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import numpy as np

from tpukit import storage
from tpukit.data.chunk import Columns
from tpukit.data.readers import streams
from tpukit.data.readers.columns import select
from tpukit.data.readers.header import listed
from tpukit.data.readers.table import CHUNK_SIZE, Row, Table
from tpukit.errors import UsageError


def read_arrays(paths: Mapping[str, str], asked: Columns) -> Table:
    """Reads one .npy file for each column."""
    source = ",".join(paths.values())
    names = list(paths)
    known = {*select(source, names, dataclasses.replace(asked, labelled=True)).names, "labels"}
    if unread := [name for name in names if name not in known]:
        raise UsageError(
            f"{source}: no array is called {listed(unread)}. "
            "The names are input_ids, attention_mask, token_type_ids and labels."
        )

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        return _side_by_side([_Array(paths[name], None) for name in wanted])

    return Table(source, "row", names, rows)


def read_npz(path: str, asked: Columns) -> Table:
    with _open_zip(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        return _side_by_side([_Array(path, members[name]) for name in wanted])

    return Table(path, "row", list(members), rows)


class _Array:
    """An array in a .npy file, or in a `member` of a .npz. Iterating streams its rows."""

    def __init__(self, path: str, member: str | None) -> None:
        self.name = path if member is None else f"{path} ({member})"
        self._path, self._member = path, member
        with self._open() as stream:
            self._shape, self._by_column, self._dtype = self._read_header(stream)
        if self._dtype.hasobject:
            raise UsageError(
                f"{self.name} holds pickled Python objects, which are unsafe to load. "
                "Pad the rows to one length and save them as numbers, or write Parquet."
            )
        self._width = math.prod(self._shape[1:])
        if not self._shape or not self._width * self._dtype.itemsize:
            raise UsageError(f"{self.name} has shape {self._shape}, not a row for each example.")
        if self._width * self._dtype.itemsize > streams.MAX_EXAMPLE_SIZE:
            raise streams.too_long(self.name)

    def __len__(self) -> int:
        return self._shape[0]

    def __iter__(self) -> Iterator[object]:
        step = max(1, CHUNK_SIZE // (self._width * self._dtype.itemsize))
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(self._open())
            self._read_header(stream)
            if self._by_column:
                stream = stack.enter_context(streams.spooled(stream))
            for start in range(0, len(self), step):
                block = self._read_rows(stream, start, min(step, len(self) - start))
                yield from block.tolist() if block.ndim == 1 else block
            stream.read(1)  # A compressed stream tests its checksum at its end.

    def _read_rows(self, stream: IO[bytes], start: int, count: int) -> np.ndarray:
        size = self._dtype.itemsize
        if self._by_column:
            pieces = []
            for column in range(self._width):
                stream.seek((column * len(self) + start) * size)
                pieces.append(stream.read(count * size))
            data = b"".join(pieces)
        else:
            data = stream.read(count * self._width * size)
        if len(data) < count * self._width * size:
            raise streams.corrupt(self.name, f"its header promises {len(self):,} rows")
        shape = (count, *self._shape[1:])
        block = np.frombuffer(data, self._dtype).reshape(
            shape, order="F" if self._by_column else "C"
        )
        return block.astype(str) if self._dtype.kind == "S" else block

    def _read_header(self, stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
        try:
            if np.lib.format.read_magic(stream) == (1, 0):
                return np.lib.format.read_array_header_1_0(stream)
            return np.lib.format.read_array_header_2_0(stream)
        except ValueError:
            raise streams.corrupt(self.name, "it has no .npy header") from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        """Opens a stream of its own, so that arrays read side by side never seek."""
        if self._member is None:
            with streams.open_bytes(self._path) as stream:
                yield stream
        else:
            with _open_zip(self._path) as archive, archive.open(self._member) as stream:
                yield stream


def _side_by_side(arrays: Sequence[_Array]) -> Iterator[Row]:
    if len(set(map(len, arrays))) > 1:
        counts = ", ".join(f"{array.name} has {len(array):,}" for array in arrays)
        raise UsageError(f"The arrays must have the same number of rows, but {counts}.")
    return enumerate(zip(*arrays, strict=True), 1)


@contextlib.contextmanager
def _open_zip(path: str) -> Iterator[zipfile.ZipFile]:
    try:
        with storage.open_read(path) as stream, zipfile.ZipFile(stream) as archive:
            yield archive
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise streams.corrupt(path, error) from None

"""Excel's .xlsx, streamed by openpyxl. One sheet of a workbook holds the examples."""

import contextlib
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from tpukit import storage
from tpukit.data.chunk import Columns, Remark
from tpukit.data.readers import grid, streams
from tpukit.data.readers.columns import select
from tpukit.data.readers.header import listed
from tpukit.data.readers.numbers import Stored
from tpukit.data.readers.table import Row, Table
from tpukit.errors import UsageError

MAX_UNZIPPED = 1 << 30  # A workbook's texts are all held in memory.
_HEAD_ROWS = 200


def read_workbook(path: str, asked: Columns) -> Table:
    with _open(path) as workbook:
        heads = {
            s.title: list(itertools.islice(_lines(s), _HEAD_ROWS)) for s in workbook.worksheets
        }
    layouts = {
        title: grid.find_header(head, asked) or grid.by_shape(head, asked)
        for title, head in heads.items()
        if head
    }
    if not layouts:
        return Table(path, "row", [], lambda wanted: ())
    fits = {title: _fit(path, layout, asked) for title, layout in layouts.items()}
    title, *rivals = [each for each, fit in fits.items() if fit == max(fits.values())]
    if rivals and fits[title]:
        raise UsageError(
            f"{path} has examples on the sheets {listed([title, *rivals])}. Save each sheet that "
            "is to be read as a file of its own."
        )
    layout = layouts[title]

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        yield from [Remark(1, "", "sheet")] * (len(layouts) - 1)
        yield from grid.titles(heads[title], layout)
        picker = grid.Picker(layout, select(path, layout.names, asked), wanted, None)
        with _open(path) as workbook:
            yield from picker.rows(
                (number, cells + [""] * (len(layout.names) - len(cells)), "")
                for number, cells in _lines(workbook[title])
                if number > layout.header
            )

    return Table(path, "row", layout.names, rows)


def _fit(path: str, layout: grid.Layout, asked: Columns) -> int:
    """How many of the columns to read a sheet has."""
    try:
        return len(select(path, layout.names, asked).names)
    except UsageError:
        return 0


def _lines(sheet: Any) -> Iterator[grid.Line]:
    sheet.reset_dimensions()  # Some writers understate them.
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_shown, row))
        if "".join(cells).strip():
            yield number, cells


def _shown(cell: Any) -> str:
    """A cell as text, with the leading zeros that a format such as 0000 gives it."""
    from openpyxl.utils.escape import unescape

    if type(cell.value) is float:
        return Stored(cell.value)
    if type(cell.value) is int and not cell.number_format.strip("0"):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else unescape(str(cell.value))


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    import openpyxl

    with storage.open_read(path) as stream:
        try:
            if sum(each.file_size for each in zipfile.ZipFile(stream).infolist()) > MAX_UNZIPPED:
                raise UsageError(f"{path} is over the limit of 1 GiB, unzipped. Save it as CSV.")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About styles, which are not read.
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            yield workbook
        except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:  # XML's is last.
            raise streams.corrupt(path, error) from None

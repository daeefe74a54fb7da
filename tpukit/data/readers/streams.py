"""Opens a file as bytes, text or lines, gzipped or not, and explains what goes wrong in reading."""

import contextlib
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO

from tpukit import storage
from tpukit.data import tfrecord
from tpukit.errors import UsageError

MAX_EXAMPLE_SIZE = 16 << 20  # Characters of a line, cell or document; bytes of an array's row.

_GZIP_MAGIC = b"\x1f\x8b\x08"


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """Opens `path`, and unzips it if its first bytes (not its name) say so."""
    with storage.open_read(path) as stream:
        if not is_gzipped(stream):
            yield stream
            return
        try:
            with io.BufferedReader(gzip.GzipFile(fileobj=stream)) as unzipped:
                yield unzipped
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise corrupt(path, error) from None


@contextlib.contextmanager
def open_text(path: str) -> Iterator[IO[str]]:
    """Opens `path` as UTF-8, without its byte-order mark and with every line ending as LF."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            raise not_utf8(path, error) from None


def read_lines(text: IO[str], path: str) -> Iterator[str]:
    """Yields each line with its ending, and never holds more than the limit."""
    number = 1
    try:
        while line := text.readline(MAX_EXAMPLE_SIZE + 1):
            if len(line) > MAX_EXAMPLE_SIZE:
                raise too_long(f"{path}, line {number}")
            if number == 1 and line.count("\0") > len(line) / 3:  # They are valid UTF-8.
                raise UsageError(f"{path} is full of NUL bytes, not text. Save it as UTF-8.")
            yield line
            number += 1
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)  # Decoding runs a block ahead.
        raise not_utf8(f"{path}, line {number}", error) from None


@contextlib.contextmanager
def spooled(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Copies the rest of `stream` to a temporary file, in which seeking is cheap."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def is_gzipped(stream: IO[bytes]) -> bool:
    start = stream.read(tfrecord.HEADER_BYTES)
    stream.seek(0)
    return start.startswith(_GZIP_MAGIC) and not tfrecord.is_header(start)


def corrupt(path: str, cause: object) -> UsageError:
    return UsageError(f"{path} is corrupt or cut off ({cause}). Copy or write the file again.")


def not_utf8(place: str, error: UnicodeDecodeError) -> UsageError:
    byte = error.object[error.start]
    return UsageError(f"{place}: byte 0x{byte:02x} is not UTF-8. Save the text as UTF-8.")


def too_long(place: str) -> UsageError:
    return UsageError(
        f"{place}: one example is over the limit of {MAX_EXAMPLE_SIZE >> 20} MiB. "
        "Check that the file has the format that its name says, or split the example."
    )

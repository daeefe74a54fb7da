"""JSON Lines and JSON arrays of objects, told apart by their first character."""

import contextlib
import itertools
import json
import reprlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import ijson

from tpukit.data.chunk import Columns
from tpukit.data.readers import streams
from tpukit.data.readers.table import CHUNK_SIZE, Row, Table
from tpukit.errors import UsageError

_HEAD_OBJECTS = 100  # Their keys are the columns: a writer may leave out a key whose value is null.
_BLOCK = 1 << 18
_SHAPE = "Write one object to a line, or one array of objects."


@contextlib.contextmanager
def open_json(path: str, asked: Columns) -> Iterator[Table]:
    with streams.open_bytes(path) as stream:
        is_array = stream.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    unit, parse = ("row", _parse_array) if is_array else ("line", _parse_lines)
    with streams.open_text(path) as text:
        objects = _only_objects(parse(text, path), f"{path}, {unit}")
        head, size = [], 0
        for number, item in itertools.islice(objects, _HEAD_OBJECTS):
            head.append((number, item))
            if (size := size + len(repr(item))) > CHUNK_SIZE:
                break

        def rows(wanted: Sequence[str]) -> Iterator[Row]:
            for number, item in itertools.chain(head, objects):
                yield number, list(map(item.get, wanted))

        yield Table(path, unit, list({key: None for _, item in head for key in item}), rows)


def _only_objects(items: Iterator[tuple[int, Any]], place: str) -> Iterator[tuple[int, Any]]:
    for number, item in items:
        if not isinstance(item, dict) or not item:
            found = reprlib.repr(item)
            raise UsageError(f"{place} {number}: {found} is not an object with fields. {_SHAPE}")
        yield number, item


def _parse_lines(text: IO[str], path: str) -> Iterator[tuple[int, Any]]:
    decode = json.JSONDecoder(strict=False).decode
    for number, line in enumerate(streams.read_lines(text, path), 1):
        if line.isspace():
            continue
        try:
            yield number, decode(line)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise UsageError(
                f"{path}, line {number}: {line.strip()[:100]!r} is not JSON ({cause}). {_SHAPE}"
            ) from None


def _parse_array(text: IO[str], path: str) -> Iterator[tuple[int, Any]]:
    items = ijson.sendable_list()
    parser = ijson.items_coro(items, "item", use_float=True)
    done = unfinished = 0
    try:
        while block := text.read(_BLOCK):
            parser.send(block.encode())
            unfinished = 0 if items else unfinished + len(block)
            if unfinished > streams.MAX_EXAMPLE_SIZE:
                raise streams.too_long(f"{path}, row {done + 1}")
            yield from enumerate(items, done + 1)
            done += len(items)
            items.clear()
        parser.close()
    except ijson.JSONError as error:
        cause = " ".join(str(error).split()).removesuffix(" (right here) ------^")
        place = f"{path}, row {done + len(items) + 1}"
        raise UsageError(f"{place}: not JSON ({cause}). {_SHAPE}") from None
    finally:
        with contextlib.suppress(ijson.JSONError):  # A parser that is left early objects to it.
            parser.close()

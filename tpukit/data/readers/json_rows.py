"""JSON Lines, JSON arrays of objects and SQuAD's JSON, told apart by how they start."""

import contextlib
import functools
import itertools
import json
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import ijson

from tpukit.data.chunk import Columns
from tpukit.data.readers import streams
from tpukit.data.readers.table import CHUNK_SIZE, Row, Table
from tpukit.errors import UsageError

_HEAD_OBJECTS = 100  # Their keys are the columns: a writer may leave out a key whose value is null.
_BLOCK = 1 << 18
_MAX_DEPTH = 100  # ijson's prefixes take memory that grows with the square of the depth.
_SHAPE = "Write one object to a line, or one array of objects."


@contextlib.contextmanager
def open_json(path: str, asked: Columns) -> Iterator[Table]:
    with streams.open_bytes(path) as stream:
        unit, parse = _layout(stream.read(_BLOCK).lstrip(b"\xef\xbb\xbf \t\r\n"))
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


def _layout(start: bytes) -> tuple[str, Callable[[IO[str], str], Iterator[tuple[int, Any]]]]:
    """What the examples of a file are called, and their parser."""
    if start.startswith(b"["):
        return "row", _parse_array
    with contextlib.suppress(ijson.JSONError, ValueError):  # The parser will say what is wrong.
        for prefix, event, _ in ijson.parse(start, buf_size=256):
            if prefix == "data.item.paragraphs":
                return "question", _parse_squad
            if prefix == "data.item.question":
                return "question", functools.partial(_parse_array, prefix="data.item")
            if (prefix, event) == ("", "end_map") or prefix.count(".") > _MAX_DEPTH:
                break
    return "line", _parse_lines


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


def _parse_squad(text: IO[str], path: str) -> Iterator[tuple[int, Any]]:
    """Yields each question with its context, and holds one paragraph at a time."""
    numbers = itertools.count(1)
    for place, paragraph in _parse_array(text, path, "data.item.paragraphs.item", "paragraph"):
        match paragraph:
            case {"context": context, "qas": [*questions]} if all(
                type(q) is dict for q in questions
            ):
                for question in questions:
                    if question.get("is_impossible") is True:
                        question["answers"] = []
                    yield next(numbers), {**question, "context": context}
            case _:
                raise UsageError(
                    f"{path}, paragraph {place}: SQuAD's paragraphs have a 'context' and a list of "
                    f"objects in 'qas', but this is {reprlib.repr(paragraph)}."
                )


def _parse_array(
    text: IO[str], path: str, prefix: str = "item", unit: str = "row"
) -> Iterator[tuple[int, Any]]:
    items = ijson.sendable_list()
    parser = ijson.items_coro(items, prefix, use_float=True)
    done = unfinished = 0
    try:
        while block := text.read(_BLOCK):
            parser.send(block.encode())
            unfinished = 0 if items else unfinished + len(block)
            if unfinished > streams.MAX_EXAMPLE_SIZE:
                raise streams.too_long(f"{path}, {unit} {done + 1}")
            yield from enumerate(items, done + 1)
            done += len(items)
            items.clear()
        parser.close()
    except ijson.JSONError as error:
        cause = " ".join(str(error).split()).removesuffix(" (right here) ------^")
        place = f"{path}, {unit} {done + len(items) + 1}"
        raise UsageError(f"{place}: not JSON ({cause}). {_SHAPE}") from None
    finally:
        with contextlib.suppress(ijson.JSONError):  # A parser that is left early objects to it.
            parser.close()

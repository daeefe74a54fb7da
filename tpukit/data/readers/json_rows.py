"""JSON Lines, JSON arrays of objects and SQuAD's JSON, told apart by how they start."""

import contextlib
import functools
import itertools
import json
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import ijson
import regex

from tpukit.data.chunk import Columns, Remark
from tpukit.data.readers import annotations, columns, streams
from tpukit.data.readers.header import listed
from tpukit.data.readers.table import Row, Table
from tpukit.errors import UsageError

_HEAD_OBJECTS = 100  # Their keys are the columns: a writer may leave out a key whose value is null.
_BLOCK = 1 << 18
_MAX_DEPTH = 100  # ijson's prefixes take memory that grows with the square of the depth.
_DEPTH = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_TOO_DEEP = f"its lists and objects are nested over {_MAX_DEPTH} deep"
# An escape of half an emoji, which ijson would refuse, or join to the next character.
_HALF = regex.compile(r"(?i)(?:\\\\|\\ud[89ab]..\\ud[c-f]..)(*SKIP)(*FAIL)|\\ud[89a-f]..")
_SHAPE = "write one object to a line, or one array of objects"

_Item = tuple[int, Any] | Remark


def read_json(path: str, asked: Columns) -> Table:
    with streams.open_text(path, asked.encoding) as text:
        unit, parse = _layout(text.read(_BLOCK).lstrip("\ufeff \t\r\n").encode())

    def objects() -> Iterator[_Item]:
        return (_as_object(item, asked.form) for item in parse(path, asked.encoding))

    names = _keys(itertools.islice(objects(), _HEAD_OBJECTS))
    if not columns.has_all(names, asked):
        names = _keys(objects())
    for number, reason, _ in itertools.islice(objects(), 0 if names else 1):  # type: ignore[misc]
        raise UsageError(f"{path}, {unit} {number}: {reason}.")

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        known, chosen = set(names), columns.select(path, names, asked)
        is_judged_late = chosen.label and annotations.VERDICT not in known
        for item in objects():
            if isinstance(item, Remark):
                yield item
                continue
            number, fields = item
            if not known.issuperset(fields):
                late = [key for key in fields if key not in known]
                _refuse_if_read(f"{path}, {unit} {number}", names, late, asked, chosen)
                known.update(late)
            if is_judged_late and annotations.is_refusal(fields.get(annotations.VERDICT)):
                yield Remark(number, "", "rejected")
            else:
                yield number, list(map(fields.get, wanted))

    return Table(path, unit, names, rows)


def _keys(objects: Iterable[_Item]) -> list[str]:
    return list({key: None for item in objects if not isinstance(item, Remark) for key in item[1]})


def _refuse_if_read(
    place: str, names: list[str], late: list[str], asked: Columns, chosen: Columns
) -> None:
    """Refuses keys that would have changed the choice of columns, had they come earlier."""
    with contextlib.suppress(UsageError):
        if columns.select(place, names + late, asked) == chosen:
            return
    raise UsageError(
        f"{place}: {listed(late)} first appears here, and the objects before have "
        f"{listed(names)}. Name the keys to read with --text_columns and --label_column. "
        f"To read only those before, pass {columns.as_flags(chosen)}."
    )


def _layout(start: bytes) -> tuple[str, Callable[[str, str | None], Iterator[_Item]]]:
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


def _as_object(item: _Item, form: str) -> _Item:
    if isinstance(item, Remark):
        return item
    number, value = item[0], annotations.flattened(item[1], form)
    if not isinstance(value, dict) or not value:
        return Remark(number, f"{reprlib.repr(value)} is not an object with fields: {_SHAPE}")
    return number, value


def _parse_lines(path: str, encoding: str | None) -> Iterator[_Item]:
    decode = json.JSONDecoder(strict=False).decode
    for number, line in enumerate(streams.read_lines(path, encoding), 1):
        try:
            if line.strip():
                yield number, decode(line)
        except RecursionError:
            yield Remark(number, _TOO_DEEP)
        except ValueError as error:
            cause = getattr(error, "msg", error)
            yield Remark(number, f"{line.strip()[:100]!r} is not JSON ({cause}): {_SHAPE}")


def _parse_squad(path: str, encoding: str | None) -> Iterator[_Item]:
    """Yields each question with its context, and holds one paragraph at a time."""
    numbers = itertools.count(1)
    for place, paragraph in _parse_array(path, encoding, "data.item.paragraphs.item", "paragraph"):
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
    path: str, encoding: str | None, prefix: str = "item", unit: str = "row"
) -> Iterator[tuple[int, Any]]:
    items, events = ijson.sendable_list(), ijson.sendable_list()
    parser = ijson.items_coro(items, prefix, use_float=True)
    scout = ijson.basic_parse_coro(events, use_float=True)  # It runs ahead, to measure the depth.
    done = unfinished = depth = 0
    try:
        with streams.open_text(path, encoding) as text:
            for block in _blocks(text):
                unfinished += _BLOCK
                if unfinished > streams.MAX_EXAMPLE_SIZE + _BLOCK:
                    raise streams.too_long(f"{path}, {unit} {done + 1}")
                if not block:  # It would mean the end.
                    continue
                with contextlib.suppress(ijson.JSONError, StopIteration):  # The parser will say.
                    scout.send(block)
                steps = map(_DEPTH.get, map(operator.itemgetter(0), events), itertools.repeat(0))
                *_, depth = depths = list(itertools.accumulate(steps, initial=depth))
                if max(depths) > _MAX_DEPTH:
                    raise UsageError(f"{path}: {_TOO_DEEP}.")
                parser.send(block)
                unfinished = 0 if items else unfinished
                yield from enumerate(items, done + 1)
                done += len(items)
                items.clear()
                events.clear()
        parser.close()
    except ijson.JSONError as error:
        cause = " ".join(str(error).split()).removesuffix(" (right here) ------^")
        place = f"{path}, {unit} {done + len(items) + 1}"
        raise UsageError(f"{place}: not JSON ({cause}): {_SHAPE}.") from None
    finally:
        for each in (parser, scout):
            with contextlib.suppress(ijson.JSONError):  # A parser that is left early objects to it.
                each.close()


def _blocks(text: IO[str]) -> Iterator[bytes]:
    """A block that may end within an escape leaves its last string to the next."""
    block = text.read(_BLOCK).removeprefix("\ufeff")
    while block:
        more = text.read(_BLOCK)
        end = block.rfind('"') + 1 if more and "\\" in block[-12:] else len(block)
        yield _HALF.sub("\ufffd", block[:end]).encode()
        block = block[end:] + more

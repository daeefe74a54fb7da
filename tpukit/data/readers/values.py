"""Checks one value of a column. A ValueError ends the sentence "It is this, but ..."."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sized
from decimal import Decimal
from itertools import repeat, zip_longest
from typing import Any

import numpy as np

from tpukit.data import characters
from tpukit.data.chunk import Words

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_STRINGS = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)*[\])}}]")
_PRINTED_OBJECT = re.compile(rf"\s*{{\s*(?:{_QUOTED})\s*:")
_SCALARS = (str, int, float)
_JSON_KEY = re.compile(r'^[\s[]*{\s*"')


def text(value: Any) -> str:
    """Half of an emoji, as a text that was cut leaves it, becomes the replacement character."""
    if not isinstance(value, str):
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        raise ValueError("it must be text")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value


def texts(value: Any) -> list[str]:
    """One text, or a list of them, less any that are empty."""
    value = listed(value)
    return [
        each for each in map(text, value if isinstance(value, list) else [value]) if each.strip()
    ]


def words(value: Any) -> list[str]:
    value = listed(value)
    if not isinstance(value, list):
        return Words(text(value))
    if not all(isinstance(word, str) for word in value):
        raise ValueError("it must be text or a list of words")
    return list(map(text, value))


def ids(value: Any) -> np.ndarray:
    try:
        if isinstance(value, str):  # A list, as it is printed into a CSV cell.
            value = [int(item) for item in value.strip("[] ").replace(",", " ").split()]
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim == 2 and len(array) == 1:  # A tokenizer's batch of one.
        array = array[0]
    kind = array.dtype.kind if array.ndim == 1 else None
    if kind in ("i", "u"):
        return array
    if kind in ("b", "f"):
        with np.errstate(invalid="ignore"):
            whole = array.astype(np.int32)
        if (whole == array).all():
            return whole
    raise ValueError("it must be a list of whole numbers")


def label(value: Any) -> Any:
    if type(value) is int or (type(value) is str and value.isalnum()):  # Nearly every label.
        return value
    value = unwrapped(chosen(value))
    if value == []:
        return None
    if isinstance(value, list) and value.count(1) == 1 and value.count(0) == len(value) - 1:
        return value.index(1)
    if not isinstance(value, str | int | float | None):
        raise ValueError(
            "a label must be a name, a number or a one-hot row (for several, use --task=multilabel)"
        )
    return str(value) if isinstance(value, bool) else value  # True would be taken for 1.


def chosen(value: Any) -> Any:
    """Makes a list of names of spaCy's `cats`, in which each has a 0 or a 1."""
    if isinstance(value, str) and _PRINTED_OBJECT.match(value):
        value = literal(value)
    if not isinstance(value, Mapping):
        return value
    if isinstance(value.get("choices"), list):  # Label Studio's JSON-MIN
        return value["choices"]
    if not all(mark in (0, 1, None) for mark in value.values()):
        raise ValueError("each of its labels must have a 0 or a 1")
    return [name for name, mark in value.items() if mark]


def tagged(value: Any, words: list[str]) -> tuple[list[str], tuple[Any, ...]]:
    """The words and their tags. A script without spaces may have a tag for each character."""
    value = listed(value)
    if isinstance(value, str):
        value = value.strip("[] ").replace(", ", " ").split()
    if not isinstance(value, list) or not all(map(isinstance, value, repeat(_SCALARS))):
        raise ValueError("it must be a list with a tag for each word")
    if isinstance(words, Words) and len(words) != len(value):
        words = characters.split(words.text)
    return words, _one_each(value, words, "words")


def token_tags(value: Any, input_ids: Sized) -> tuple[int, ...]:
    return _one_each(ids(value).tolist(), input_ids, "token ids")


def answers(value: Any) -> tuple[tuple[int, str], ...]:
    """Takes SQuAD's list of objects, or Hugging Face's object of lists. An unknown start is -1."""
    try:
        value = listed(literal(value) if isinstance(value, str) else value)
        if isinstance(value, Mapping):
            starts, texts = listed(value["answer_start"]), listed(value["text"])
            pairs = [(starts, texts)] if isinstance(texts, str) else zip_longest(starts, texts)
        else:
            pairs = [(each.get("answer_start"), each["text"]) for each in value]
        written = [(start, answer) for start, answer in pairs if answer != ""]
        found = tuple((_start(at), text(each)) for at, each in written if isinstance(each, str))
        if found or not written:
            return found
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ValueError('it must be like {"text": ["Paris"], "answer_start": [17]}')


def _start(value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return -1


def listed(value: Any) -> Any:
    """Plain Python, with a list for an array, a tuple or strings that were printed into a cell."""
    if isinstance(value, str) and _PRINTED_STRINGS.fullmatch(value.strip()):
        return list(map(literal, re.findall(_QUOTED, value)))  # NumPy prints no commas.
    if isinstance(value, tuple | set | frozenset):
        return list(value) if isinstance(value, tuple) else sorted(value, key=str)
    if isinstance(value, Decimal):  # as a database's numbers arrive
        return int(value) if value.is_finite() and value == int(value) else float(value)
    return value.tolist() if hasattr(value, "tolist") else value


def literal(printed: str) -> Any:
    """What JSON or Python printed. Only JSON puts an object's keys in double quotes."""
    try:
        return (json.loads if _JSON_KEY.search(printed[:100]) else ast.literal_eval)(
            printed.strip()
        )
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError("it is neither JSON nor a Python value") from None


def unwrapped(value: Any) -> Any:
    """As `listed`, but a list of one value becomes that value."""
    while not isinstance(value, str):
        value = listed(value)
        if not isinstance(value, list) or len(value) != 1:
            return value
        value = value[0]
    return text(value.strip())


def _one_each(tags: list[Any], tagged: Sized, what: str) -> tuple[Any, ...]:
    if len(tags) != len(tagged):
        raise ValueError(f"that is {len(tags)} tags for {len(tagged)} {what}")
    return tuple(tags)

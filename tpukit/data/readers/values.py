"""Checks one value of a column. A ValueError ends the sentence "It is this, but ..."."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_STRINGS = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})[\s,]*)*[\])}}]")


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("it must be text")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("text cannot hold half of a surrogate pair") from None
    return value


def words(value: Any) -> list[str]:
    value = listed(value)
    if isinstance(value, str):
        return text(value).split()
    if not isinstance(value, list) or not all(isinstance(word, str) for word in value):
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
    value = _unwrapped(value)
    if isinstance(value, list) and value.count(1) == 1 and value.count(0) == len(value) - 1:
        return value.index(1)
    if not isinstance(value, str | int | float | None):
        raise ValueError("a label must be a name, a number or a one-hot row")
    return value


def number(value: Any) -> Any:
    value = _unwrapped(value)
    if not isinstance(value, str | int | float | None):
        raise ValueError("it must be one number")
    return value


def word_tags(value: Any, sentence: Sized) -> tuple[Any, ...]:
    value = listed(value)
    if isinstance(value, str):
        value = value.strip("[] ").replace(", ", " ").split()
    if not isinstance(value, list) or not all(isinstance(t, str | int | float) for t in value):
        raise ValueError("it must be a list with a tag for each word")
    return _one_each(list(map(_unwrapped, value)), sentence, "words")


def token_tags(value: Any, input_ids: Sized) -> tuple[int, ...]:
    return _one_each(ids(value).tolist(), input_ids, "token ids")


def answers(value: Any, context: str, question: str) -> tuple[tuple[int, str], ...]:
    """Takes SQuAD's list of objects, or Hugging Face's object of lists."""
    try:
        value = listed(_literal(value) if isinstance(value, str) else value)
        if isinstance(value, Mapping):
            pairs = list(zip(value["answer_start"], value["text"], strict=True))
        else:
            pairs = [(each["answer_start"], each["text"]) for each in value]
        found = tuple((int(start), text(answer)) for start, answer in pairs if answer != "")
    except (KeyError, TypeError, ValueError):
        raise ValueError('it must be like {"text": ["Paris"], "answer_start": [17]}') from None
    for start, answer in found:
        if start < 0 or not context.startswith(answer, start):
            there = context[max(start, 0) :][: len(answer)]
            raise ValueError(
                f"the context of the question {question!r} has {there[:80]!r} at character "
                f"{start}, not {answer[:80]!r}"
            )
    return found


def listed(value: Any) -> Any:
    """Makes a list of an array, a tuple or a list of strings that was printed into a cell."""
    if isinstance(value, str) and _PRINTED_STRINGS.fullmatch(value.strip()):
        return list(map(_literal, re.findall(_QUOTED, value)))  # NumPy prints no commas.
    if isinstance(value, tuple | set | frozenset):
        return list(value) if isinstance(value, tuple) else sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else value


def _literal(printed: str) -> Any:
    """What JSON or Python printed."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError):
            return parse(printed)
    raise ValueError("it is neither JSON nor a Python value")


def _unwrapped(value: Any) -> Any:
    """Plain Python, with a list of one value as that value."""
    if isinstance(value, str):
        return value.strip()
    value = listed(value)
    return _unwrapped(value[0]) if isinstance(value, list) and len(value) == 1 else value


def _one_each(tags: list[Any], tagged: Sized, what: str) -> tuple[Any, ...]:
    if len(tags) != len(tagged):
        raise ValueError(f"that is {len(tags)} tags for {len(tagged)} {what}")
    return tuple(tags)

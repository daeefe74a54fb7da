"""Tokenizes the words, raw text or ids that are to be tagged, and finds where words start."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tpukit.data import characters, pieces
from tpukit.data.chunk import Chunk
from tpukit.data.tokenizing import Tokenizing


@dataclasses.dataclass(frozen=True)
class Sentence:
    """One input's tokens, of any number, with the special ones around them.

    Attributes:
        body: Where the tokens begin and end that lie within the special ones.
        starts: The position of the token that takes each tag, by the index of the tag.
        words: None for input that is already tokenized.
        text: As it was written, if the tokenizer split it.
    """

    ids: list[int]
    types: list[int]
    body: tuple[int, int]
    starts: dict[int, int]
    words: list[str] | None
    text: str | None = None


def encode(chunk: Chunk, tokenizing: Tokenizing) -> Iterator[Sentence]:
    """Text that has no tags is split by the tokenizer. Tags go with the words as they are given."""
    if not chunk.texts:
        return _from_ids(chunk, tokenizing)
    given = chunk.texts[0]
    raw = [None if chunk.labels else getattr(words, "text", None) for words in given]
    texts = _from_texts([text for text in raw if text is not None], tokenizing)
    lists = _from_words([w for w, text in zip(given, raw, strict=True) if text is None], tokenizing)
    return (next(lists if text is None else texts) for text in raw)


def located(words: Sequence[str], text: str | None) -> tuple[str, list[tuple[int, int]]]:
    """The text, which without one is the words with spaces between, and each word's characters."""
    if text is None:
        ends = itertools.accumulate(len(word) + 1 for word in words)
        spans = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]
        return " ".join(words), spans
    # The tokenizer saw the text with other spaces, so the words are looked for without any.
    solid, places = text.replace(" ", ""), [at for at, x in enumerate(text) if x != " "]
    spans, end = [], 0
    for word in (word.replace(" ", "") for word in words):
        start = solid.index(word, end)
        end = start + len(word)
        spans.append((places[start], places[end - 1] + 1))
    return text, spans


def _from_ids(chunk: Chunk, tokenizing: Tokenizing) -> Iterator[Sentence]:
    """Adds an opening or closing token that is missing: without it, a tagger finds few entities."""
    paddings = tokenizing.token_ids(chunk).padding_before()
    for ids, types, padding in zip(*tokenizing.unpadded(chunk), paddings, strict=True):
        own = [i for i in range(len(ids)) if not tokenizing.is_special(ids, i)]
        before = tokenizing.frame[0] if own[:1] == [0] else []
        after = tokenizing.frame[1] if own[-1:] == [len(ids) - 1] else []
        starts = {padding + i: len(before) + i for i in own}
        first, last = (own[0], own[-1]) if own else (1, len(ids) - 2)
        body = len(before) + min(first, 1), len(before) + max(last + 1, len(ids) - 1)
        types = types[:1] * len(before) + types + types[-1:] * len(after)
        yield Sentence(before + ids + after, types, body, starts, None)


def _from_words(sentences: Sequence[list[str]], tokenizing: Tokenizing) -> Iterator[Sentence]:
    backend, space = tokenizing.backend, " " * tokenizing.marks_spaces
    step = pieces.PIECE // 8  # words
    unknown = getattr(tokenizing.tokenizer, "unk_token", None) or "?"
    spaced = ([space + word[: pieces.PIECE] for word in words] for words in sentences)
    inputs = [[words[i : i + step] for i in range(0, len(words) or 1, step)] for words in spaced]
    options = {"is_pretokenized": True, "add_special_tokens": False}
    encoded = pieces.encode(backend.encode_batch, inputs, **options)
    for words, parts, encodings in zip(sentences, inputs, encoded, strict=True):
        ids: list[int] = []
        starts: list[int] = []
        for part, encoding in zip(parts, encodings, strict=True):
            if lost := set(range(len(part))).difference(encoding.word_ids):
                # The normalizer deletes some characters, but their word still needs a tag.
                part = [unknown if i in lost else word for i, word in enumerate(part)]
                encoding = backend.encode(part, **options)
            starts += (len(ids) + start for start in _word_starts(encoding))
            ids += encoding.ids
        yield _framed(ids, starts, list(words), tokenizing)


def _from_texts(texts: Sequence[str], tokenizing: Tokenizing) -> Iterator[Sentence]:
    spaced = map(characters.spaced, texts)
    if tokenizing.marks_spaces:  # Each word was learned with one space before it.
        spaced = map(_with_single_spaces, spaced)
    inputs = list(map(pieces.cut, spaced))
    encoded = pieces.encode(tokenizing.backend.encode_batch, inputs, add_special_tokens=False)
    for text, parts, encodings in zip(texts, inputs, encoded, strict=True):
        ids: list[int] = []
        words: dict[int, str] = {}
        for part, encoding in zip(parts, encodings, strict=True):
            words.update((len(ids) + start, word) for start, word in _words(part, encoding))
            ids += encoding.ids
        sentence = _framed(ids, list(words), list(words.values()), tokenizing)
        yield dataclasses.replace(sentence, text=text)


def _with_single_spaces(text: str) -> str:
    return "".join(f" {word}" for word in text.split())


def _words(text: str, encoding: Any) -> list[tuple[int, str]]:
    """The first token and the text of each word. Words that share a character are one."""
    starts = _word_starts(encoding)
    if not starts:
        return []
    offsets = np.array(encoding.offsets)
    spans = np.stack([offsets[starts, 0], np.maximum.reduceat(offsets[:, 1], starts)], axis=1)
    found: list[list[int]] = []
    for token, (begin, end) in zip(starts, characters.whole(text, spans).tolist(), strict=True):
        if found and begin < found[-1][2]:
            found[-1][2] = end
        elif text[begin:end].strip():
            found.append([token, begin, end])
    return [(token, text[begin:end].strip()) for token, begin, end in found]


def _word_starts(encoding: Any) -> list[int]:
    owners = encoding.word_ids
    return [i for i, owner in enumerate(owners) if i == 0 or owner != owners[i - 1]]


def _framed(
    ids: list[int], starts: list[int], words: list[str], tokenizing: Tokenizing
) -> Sentence:
    opening, closing = tokenizing.frame
    framed, first = opening + ids + closing, len(opening)
    positions = {index: first + start for index, start in enumerate(starts)}
    return Sentence(framed, [0] * len(framed), (first, first + len(ids)), positions, words)

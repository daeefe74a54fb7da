"""Tokenizes whole documents, and cuts each into windows that all have its special tokens."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenizers import Encoding

from tpukit.data import pieces
from tpukit.data.chunk import Chunk, Fault
from tpukit.data.tokenizing import Tokenizing, Tokens, rooms_for
from tpukit.tasks.several_texts import MOST_TEXTS
from tpukit.tasks.windows import overlap_for, windows


class _Document(NamedTuple):
    """`texts` says where the tokens of its text lie, or those of each of a pair."""

    ids: list[int]
    types: list[int]
    texts: list[range]

    @property
    def frame(self) -> int:
        return len(self.ids) - sum(map(len, self.texts))


@dataclasses.dataclass(frozen=True)
class DocumentWindows:
    tokenizing: Tokenizing
    doc_stride: int | None

    def faults(self, chunk: Chunk) -> list[Fault]:
        """Only what is large enough to be over the limit is tokenized for this."""
        if chunk.texts:
            blank = _framed(self._pattern(len(chunk.texts)), [[]] * len(chunk.texts))
            room = (self.tokenizing.max_length - blank.frame) // len(chunk.texts)
            surely_within = MOST_TEXTS * (room - overlap_for(room, self.doc_stride))
            sizes = [sum(len(x.encode()) for x in row) for row in zip(*chunk.texts, strict=True)]
        else:
            surely_within, sizes = MOST_TEXTS, self.tokenizing.token_ids(chunk).sizes.tolist()
        large = [at for at, size in enumerate(sizes) if size > surely_within]
        documents = self._documents(chunk.take(large)) if large else ()
        return [
            Fault(at, f"it would take over the limit of {MOST_TEXTS:,} windows")
            for at, document in zip(large, documents, strict=True)
            if len(self._spans(document)) > MOST_TEXTS
        ]

    def encode(self, chunk: Chunk) -> Tokens:
        """The windows of each document end to end, with their `lengths` and `positions`."""
        found: Tokens = {"input_ids": [], "token_type_ids": [], "lengths": [], "positions": []}
        for document in self._documents(chunk):
            kept = [_around(document, spans) for spans in self._spans(document)]
            for name, values in (("input_ids", document.ids), ("token_type_ids", document.types)):
                runs = (values[run.start : run.stop] for window in kept for run in window)
                found[name].append(list(itertools.chain.from_iterable(runs)))
            found["lengths"].append([sum(map(len, window)) for window in kept])
            found["positions"].append([0] * len(kept))
        return found

    def _spans(self, document: _Document) -> list[list[range]]:
        """What each window has of each text. Two long texts move on side by side."""
        if len(document.ids) <= self.tokenizing.max_length:
            return [document.texts]
        room = self.tokenizing.max_length - document.frame
        overlap = overlap_for(room // len(document.texts), self.doc_stride)
        rooms = rooms_for(list(map(len, document.texts)), room)
        cut = [
            [text[x.start : x.stop] for x in windows(len(text), own, overlap)]
            if len(text) > own
            else [text]
            for text, own in zip(document.texts, rooms, strict=True)
        ]
        number = max(map(len, cut))
        return [[own[nth * len(own) // number] for own in cut] for nth in range(number)]

    def _documents(self, chunk: Chunk) -> Iterator[_Document]:
        if not chunk.texts:
            return map(self._of_ids, *self.tokenizing.unpadded(chunk))
        encode, pattern = self.tokenizing.backend.encode_batch_fast, self._pattern(len(chunk.texts))
        columns = (
            pieces.encode(encode, list(map(pieces.cut, column)), add_special_tokens=False)
            for column in chunk.texts
        )
        return (_framed(pattern, list(map(self._joined, x))) for x in zip(*columns, strict=True))

    def _joined(self, encodings: Iterable[Encoding]) -> list[int]:
        """The ids of a text's pieces, which need not be read far past the limit."""
        ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
        return list(itertools.islice(ids, (MOST_TEXTS + 1) * self.tokenizing.max_length))

    def _pattern(self, texts: int) -> list[tuple[int | None, int]]:
        """The id and type of each special token, and in each text's place, None and its type."""
        encoding = self.tokenizing.backend.encode("a", "a" if texts > 1 else None)
        parts = encoding.sequence_ids
        return [
            (encoding.ids[at] if parts[at] is None else None, type_)
            for at, type_ in enumerate(self.tokenizing.types(encoding))
            if parts[at] is None or parts[at] not in parts[:at]
        ]

    def _of_ids(self, ids: list[int], types: list[int]) -> _Document:
        """Ids are a pair if their closing token also parts them in one place, once or twice."""
        opens, closes = (self.tokenizing.is_special(ids, at) for at in (0, len(ids) - 1))
        body = range(opens, max(len(ids) - closes, opens))
        marks = [at for at in body if ids[at] == ids[-1]] if closes else []
        if not marks or marks[-1] - marks[0] > 1:
            return _Document(ids, types, [body])
        return _Document(ids, types, [range(opens, marks[0]), range(marks[-1] + 1, body.stop)])


def _framed(pattern: Iterable[tuple[int | None, int]], texts: Sequence[list[int]]) -> _Document:
    document = _Document([], [], [])
    for special, type_ in pattern:
        ids = texts[len(document.texts)] if special is None else [special]
        if special is None:
            document.texts.append(range(len(document.ids), len(document.ids) + len(ids)))
        document.ids.extend(ids)
        document.types.extend([type_] * len(ids))
    return document


def _around(document: _Document, spans: Sequence[range]) -> list[range]:
    """The places of one window: `spans`, and the special tokens before, between and after."""
    runs, start = [], 0
    for text, span in zip(document.texts, spans, strict=True):
        runs += [range(start, text.start), span]
        start = text.stop
    return [*runs, range(start, len(document.ids))]

"""Turns a chunk of text, or of other people's token ids, into checked ids without padding."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from tpukit.data import pieces
from tpukit.data.chunk import Chunk, Fault
from tpukit.data.manifest import digest
from tpukit.data.threads import map_ahead
from tpukit.data.token_ids import TokenIds
from tpukit.errors import UsageError
from tpukit.hub.tokenizer import with_settings
from tpukit.models.spec import ModelSpec

Tokens = dict[str, list[Any]]
"""`input_ids` and `token_type_ids`, each a list per example."""

_PROBE = ("Crème Brûlée isn't  2,5× 東京 😀", " a second TEXT.")  # noqa: RUF001
_SPACES = " \t\n\r"  # as an added token has them: ModernBERT has one for each run of spaces
_SPACES_AS_BYTES = "ĠĉĊč"  # as byte-level BPE writes those. SentencePiece writes a space as ▁.
_LONGEST_HEAD = 1 << 20  # characters that are searched for the tokens that an example keeps


class Tokenizing:
    """A model's tokenizer and limits. Input that is already tokenized needs no tokenizer.

    `spec` is the model's, with room for any tokens that were added to the tokenizer.
    """

    def __init__(self, tokenizer: Any | None, spec: ModelSpec, max_length: int | None) -> None:
        self.tokenizer, self.spec = tokenizer, spec
        self.max_length = max_length or spec.max_length
        if self.max_length > spec.max_length:
            raise UsageError(
                f"--max_seq_length={max_length} is over this model's limit of {spec.max_length}."
            )
        if tokenizer is not None and len(tokenizer) > spec.vocab_size:
            if tokenizer.vocab_size > spec.vocab_size:
                raise UsageError(
                    f"The tokenizer has {len(tokenizer):,} tokens and the model only "
                    f"{spec.vocab_size:,}. Check --tokenizer. If it is the model's own with more "
                    f"tokens at its end, add --config_overrides=vocab_size={len(tokenizer)}."
                )
            self.spec = spec.from_config({**spec.config, "vocab_size": len(tokenizer)})

    @functools.cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """A private copy of the fast tokenizer, which neither pads nor truncates."""
        if self.tokenizer is None:
            raise UsageError("The model has no tokenizer files. Name a tokenizer with --tokenizer.")
        backend = tokenizers.Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        return backend

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies what the tokenizer does, and not how a release of transformers writes it."""
        if self.tokenizer is None:
            return f"none, {self.spec.vocab_size} ids, {self.spec.type_vocab_size} types"
        probe = self.backend.encode(*_PROBE)
        return digest([self.backend.get_vocab(), probe.ids, self.types(probe)])

    def types(self, encoding: tokenizers.Encoding) -> list[int]:
        """Token types as PyTorch would be given them. A model without any just ignores them."""
        return encoding.type_ids if self._keeps_types else [0] * len(encoding)

    @functools.cached_property
    def _keeps_types(self) -> bool:
        size, names = self.spec.type_vocab_size, getattr(self.tokenizer, "model_input_names", ())
        return size == 0 or (size > 1 and "token_type_ids" in names)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        """The ids that mark structure. The unknown token stands for text, so it is not one."""
        added = self.backend.get_added_tokens_decoder()
        special = {id_ for id_, token in added.items() if token.special}.union(*self.frame)
        return frozenset(special - {getattr(self.tokenizer, "unk_token_id", None)})

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that go before one text, and those that go after it."""
        encoding = self.backend.encode("a")
        own = [i for i, part in enumerate(encoding.sequence_ids) if part is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def is_special(self, row: Sequence[int], position: int) -> bool:
        """A mask stands for a word. With no tokenizer to ask, both ends are taken as special."""
        if self.tokenizer is None:
            return position in (0, len(row) - 1)
        return row[position] in self.special_ids and row[position] != self.tokenizer.mask_token_id

    @functools.cached_property
    def marks_spaces(self) -> bool:
        """Whether a word needs a space before it to be tokenized as it is in running text."""
        one, two = (self.backend.encode(x, add_special_tokens=False).ids for x in ("a", "a a"))
        return two != one + one

    def word_starts(self) -> np.ndarray:
        """For each id, whether it begins a word."""
        vocabulary = self.backend.get_vocab()
        inner = getattr(self.backend.model, "continuing_subword_prefix", None)
        is_byte_level = "Ġ" in "".join(self.backend.encode("a a").tokens)
        spaces = tuple(_SPACES + (_SPACES_AS_BYTES if is_byte_level else "▁"))
        starts = np.ones(self.backend.get_vocab_size(), bool)
        for token, id_ in vocabulary.items():
            starts[id_] = not token.startswith(inner) if inner else token.startswith(spaces)
        return starts

    def as_trained(self, by_word: bool) -> Any | None:
        """The tokenizer for an export, whose defaults do to text what training did."""
        if self.tokenizer is None:
            return None
        settings: dict[str, Any] = {"model_max_length": self.max_length}
        settings.update(truncation_side="right", padding_side="right")
        if by_word and self.marks_spaces:
            settings["add_prefix_space"] = True
        if self.spec.type_vocab_size < 2:
            settings["model_input_names"] = ["input_ids", "attention_mask"]
        return with_settings(self.tokenizer, settings)

    def token_ids(self, chunk: Chunk) -> TokenIds:
        pad_id = getattr(self.tokenizer, "pad_token_id", None)
        return TokenIds(chunk, self.spec.pad_token_id if pad_id is None else pad_id)

    def faults(self, chunk: Chunk) -> list[Fault]:
        """What is wrong with examples that are already tokenized."""
        return self.token_ids(chunk).faults(self.spec) if chunk.tokens else []

    def encode_all(
        self, chunks: Iterable[Chunk], counts: Counter[str]
    ) -> Iterator[tuple[Chunk, Tokens]]:
        def encode(chunk: Chunk) -> tuple[Chunk, Tokens, Counter[str]]:
            own: Counter[str] = Counter()  # threads must not share one
            return chunk, self.encode(chunk, own), own

        for chunk, tokens, own in map_ahead(encode, chunks):
            counts.update(own)
            yield chunk, tokens

    def encode(self, chunk: Chunk, counts: Counter[str]) -> Tokens:
        """Cuts examples to `max_length`, keeping the special tokens, and counts those it cut."""
        shortened: set[int] = set()
        if chunk.texts:
            columns = [self.heads(column, shortened) for column in chunk.texts]
            texts = list(zip(*columns, strict=True)) if len(columns) == 2 else columns[0]
            encodings = self.backend.encode_batch_fast(texts)
            ids, types = [e.ids for e in encodings], list(map(self.types, encodings))
        else:
            ids, types = self.unpadded(chunk)
        limit = self.max_length
        for index, row in enumerate(ids):
            if len(row) > limit:
                shortened.add(index)
                if chunk.texts:
                    kept = _longest_first(encodings[index].sequence_ids, limit)
                else:
                    closes = self.is_special(row, len(row) - 1)
                    kept = [*range(limit - 1), -1 if closes else limit - 1]
                ids[index], types[index] = [row[i] for i in kept], [types[index][i] for i in kept]
        if shortened:
            counts["truncated"] += len(shortened)
        return {"input_ids": ids, "token_type_ids": types}

    def heads(self, texts: list[str], shortened: set[int]) -> list[str]:
        """Enough of each text to fill an example. Adds the index of any that it cut to the set."""
        if max(map(len, texts), default=0) <= pieces.PIECE:
            return texts
        heads = list(map(self._head, texts))
        shortened.update(i for i, head in enumerate(heads) if len(head) < len(texts[i]))
        return heads

    def _head(self, text: str) -> str:
        size = pieces.PIECE
        while size < min(len(text), _LONGEST_HEAD):
            if len(self.backend.encode_batch_fast([text[:size]])[0]) > 2 * self.max_length:
                break
            size *= 2
        return text[:size]

    def unpadded(self, chunk: Chunk) -> tuple[list[list[int]], list[list[int]]]:
        """The real tokens of tokenized input, and their types."""
        ids, types = self.token_ids(chunk).unpadded()
        self._check_special_tokens(chunk, ids)
        return ids, types

    def _check_special_tokens(self, chunk: Chunk, rows: list[list[int]]) -> None:
        """Ids from another vocabulary are often in range, but give themselves away at both ends."""
        ends = {(row[0], row[-1]) for row in rows if row}
        if self.tokenizer is None or len(ends) != 1 or len({tuple(row) for row in rows[:8]}) < 2:
            return
        (first, last), expected = ends.pop(), self.backend.encode("").ids
        if len(rows) >= 8 and first != last and len(expected) == 2 and first != expected[0]:
            raise UsageError(
                f"{chunk.where(0)}: examples start with the id {first} and end with {last}, but "
                f"this tokenizer's use {expected[0]} and {expected[1]}. They were made with "
                "another tokenizer: use the model that it belongs to."
            )


def rooms_for(sizes: Sequence[int], room: int) -> list[int]:
    """Deals `room` to a text or a pair. The shorter of two gets what it needs, up to half."""
    if len(sizes) == 1:
        return [room]
    least = min(*sizes, room // 2)
    return [room - least, least] if sizes[1] < sizes[0] else [least, room - least]


def _longest_first(parts: Sequence[int | None], limit: int) -> list[int]:
    """The positions to keep, taking tokens off the end of the longer text as transformers does.

    `parts` says which text each token is from. The tokenizer's own truncation also builds every
    combination of what it cut off, which for a pair of long documents exhausts memory.
    """
    sizes = rooms_for([parts.count(0), parts.count(1)], max(limit - parts.count(None), 0))
    kept = []
    for position, part in enumerate(parts):
        if part is not None:
            sizes[part] -= 1
        if part is None or sizes[part] >= 0:
            kept.append(position)
    return kept

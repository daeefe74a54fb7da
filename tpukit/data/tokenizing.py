"""Turns a chunk of text, or of other people's token ids, into checked ids without padding."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from tpukit.data.chunk import Chunk
from tpukit.data.manifest import digest
from tpukit.data.threads import map_ahead
from tpukit.errors import UsageError
from tpukit.models.spec import ModelSpec

Tokens = dict[str, list[Any]]
"""`input_ids` and `token_type_ids`, each a list per example."""

_PROBE = ("Crème Brûlée isn't  2,5× 東京 😀", " a second TEXT.")  # noqa: RUF001


class Tokenizing:
    """A model's tokenizer and limits. Input that is already tokenized needs no tokenizer."""

    def __init__(self, tokenizer: Any | None, spec: ModelSpec, max_length: int | None) -> None:
        self.tokenizer, self.spec = tokenizer, spec
        self.max_length = max_length or spec.max_length
        if self.max_length > spec.max_length:
            raise UsageError(
                f"--max_seq_length={max_length} is over this model's limit of {spec.max_length}."
            )
        if tokenizer is not None and len(tokenizer) > spec.vocab_size:
            raise UsageError(
                f"The tokenizer has {len(tokenizer):,} tokens and the model only "
                f"{spec.vocab_size:,}, so they do not belong together. Check --tokenizer."
            )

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

    @property
    def special_ids(self) -> list[int]:
        """The ids that mark structure. The unknown token stands for text, so it is not one."""
        added = self.backend.get_added_tokens_decoder()
        special = {id_ for id_, token in added.items() if token.special}
        return sorted(special - {getattr(self.tokenizer, "unk_token_id", None)})

    @functools.cached_property
    def marks_spaces(self) -> bool:
        """Whether a word needs a space before it to be tokenized as it is in running text."""
        inside = self.backend.encode("a a", add_special_tokens=False).ids[-1]
        return self.backend.encode("a", add_special_tokens=False).ids[-1] != inside

    def word_starts(self) -> np.ndarray:
        """For each id, whether it begins a word."""
        vocabulary = self.backend.get_vocab()
        inner = getattr(self.backend.model, "continuing_subword_prefix", None)
        starts = np.ones(self.backend.get_vocab_size(), bool)
        for token, id_ in vocabulary.items():
            # Byte-level BPE writes a space as Ġ, and SentencePiece as ▁.
            starts[id_] = not token.startswith(inner) if inner else token.startswith(("Ġ", "▁"))
        return starts

    def padding_before(self, chunk: Chunk, index: int) -> int:
        """How much padding a tokenized example has on its left."""
        if "attention_mask" in chunk.tokens:
            return int(np.argmax(chunk.tokens["attention_mask"][index]))
        return int(
            np.argmax(np.not_equal(chunk.tokens["input_ids"][index], self.spec.pad_token_id))
        )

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
        if chunk.texts:
            pairs = len(chunk.texts) == 2
            texts = list(zip(*chunk.texts, strict=True)) if pairs else chunk.texts[0]
            encodings = self.backend.encode_batch_fast(texts)
            ids, types = [e.ids for e in encodings], list(map(self.types, encodings))
        else:
            ids, types = self.unpadded(chunk)
        for index, row in enumerate(ids):
            if len(row) > self.max_length:
                counts["truncated"] += 1
                if chunk.texts:
                    kept = _longest_first(encodings[index].sequence_ids, self.max_length)
                else:
                    kept = [*range(self.max_length - 1), -1]
                ids[index], types[index] = [row[i] for i in kept], [types[index][i] for i in kept]
            elif not row:
                raise UsageError(f"{chunk.where(index)}: the example has no tokens.")
        return {"input_ids": ids, "token_type_ids": types}

    def unpadded(self, chunk: Chunk) -> tuple[list[list[int]], list[list[int]]]:
        """The real tokens of tokenized input, and their types. A TPU would check none of this."""
        spec = self.spec
        lengths = np.fromiter(map(len, chunk.tokens["input_ids"]), int)
        owner = np.repeat(np.arange(len(chunk)), lengths)

        def refuse(wrong: np.ndarray, values: np.ndarray, problem: str) -> None:
            for at in np.flatnonzero(wrong)[:1]:
                raise UsageError(f"{chunk.where(owner[at])}: {problem.format(values[at])}")

        flat = {}
        for name, rows in chunk.tokens.items():
            for index in np.flatnonzero(np.fromiter(map(len, rows), int) != lengths)[:1]:
                raise UsageError(
                    f"{chunk.where(index)}: {name} has {len(rows[index])} values, "
                    f"but input_ids has {lengths[index]}."
                )
            flat[name] = rows.ravel() if isinstance(rows, np.ndarray) else np.concatenate(rows)
        ids = flat["input_ids"]
        mask = flat.get("attention_mask", ids != spec.pad_token_id)
        refuse((mask != 0) & (mask != 1), mask, "attention_mask holds {}; it must be 0 or 1.")
        real = mask.astype(bool)
        types = flat.get("token_type_ids", np.zeros_like(ids))
        refuse(
            real & ((ids < 0) | (ids >= spec.vocab_size)),
            ids,
            f"input_ids holds {{}}, but the model's ids are 0 to {spec.vocab_size - 1}. "
            "Was it tokenized for another model?",
        )
        if spec.type_vocab_size:
            refuse(
                real & ((types < 0) | (types >= spec.type_vocab_size)),
                types,
                f"token_type_ids holds {{}}, but the model's are 0 to {spec.type_vocab_size - 1}.",
            )
        places = np.flatnonzero(real)
        after_gap = np.zeros_like(real)
        after_gap[places[1:]] = (np.diff(places) > 1) & (np.diff(owner[places]) == 0)
        refuse(after_gap, ids, "the token {} comes after padding. Padding must be at one end.")

        ends = np.bincount(owner[real], minlength=len(chunk)).cumsum().tolist()
        id_rows, type_rows = (_split(x[real].tolist(), ends) for x in (ids, types))
        self._check_special_tokens(chunk, id_rows)
        return id_rows, type_rows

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


def _split(values: list[int], ends: list[int]) -> list[list[int]]:
    return [values[start:end] for start, end in itertools.pairwise([0, *ends])]


def _longest_first(parts: Sequence[int | None], limit: int) -> list[int]:
    """The positions to keep, taking tokens off the end of the longer text as transformers does.

    `parts` says which text each token is from. The tokenizer's own truncation also builds every
    combination of what it cut off, which for a pair of long documents exhausts memory.
    """
    sizes = [parts.count(0), parts.count(1)]
    room = max(limit - parts.count(None), 0)
    shorter = int(sizes[1] < sizes[0])
    sizes[shorter] = min(sizes[shorter], room // 2)
    sizes[1 - shorter] = room - sizes[shorter]
    kept = []
    for position, part in enumerate(parts):
        if part is not None:
            sizes[part] -= 1
        if part is None or sizes[part] >= 0:
            kept.append(position)
    return kept

"""Masked language modelling (Devlin et al. 2019): predict the tokens that were hidden."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.data import pieces
from tpukit.data.chunk import Chunk, Fault
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.shards import Examples
from tpukit.data.threads import map_ahead
from tpukit.errors import UsageError
from tpukit.models import heads, ops
from tpukit.models.ops import Tensor, Tensors
from tpukit.planner.workload import Workload
from tpukit.tasks.base import Scored, Task

if TYPE_CHECKING:
    import tensorflow as tf

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

_PREMASKED = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")


class MaskedLM(Task):
    head_class = heads.MaskedLM
    metric_names = ("accuracy", "perplexity")
    label_form = "none"
    needs_labels = False

    @property
    def chooses_length(self) -> bool:
        return not (self.predicting or self.config.task.line_by_line)

    @property
    def settings(self) -> dict[str, Any]:
        extra = {"line_by_line": self.config.task.line_by_line, "predicting": self.predicting}
        return {**super().settings, **extra}

    def faults(self, chunk: Chunk) -> Iterator[Fault]:
        yield from super().faults(chunk)
        if _PREMASKED[0] not in chunk.tokens:
            return
        for index, length in enumerate(self.tokenizing.token_ids(chunk).sizes):
            if len({len(chunk.tokens[name][index]) for name in _PREMASKED}) > 1:
                yield Fault(index, f"{', '.join(_PREMASKED)} differ in length")
                continue
            limits = length, self.head.outputs
            for name, values, limit in zip(_PREMASKED, _masked(chunk, index), limits, strict=False):
                for value in values[(values < 0) | (values >= limit)][:1]:
                    yield Fault(index, f"{name} holds {value}, outside 0 to {limit - 1}")

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        stream: list[int] = []
        for result, own in map_ahead(self._encode_chunk, chunks):
            counts.update(own)
            if isinstance(result, list):
                stream += result
                whole = len(stream) // self._room * self._room
                yield self._blocks(stream[:whole])
                del stream[:whole]
            else:
                yield result
        if stream and (rest := stream[: -len(self.tokenizing.frame[1]) or None]):
            yield self._blocks(rest)

    def _encode_chunk(self, chunk: Chunk) -> tuple[Examples | list[int], Counter[str]]:
        """Whole examples, or tokens that are still to be cut into blocks."""
        counts: Counter[str] = Counter()
        if _PREMASKED[0] in chunk.tokens:
            return self._premasked(chunk, counts), counts
        if not (self.chooses_length and chunk.texts):
            examples = self.tokenizing.encode(chunk, counts)
            if self.predicting:  # fill in the mask tokens that the text already has
                rows, mask = examples["input_ids"], self._mask_id
                examples["positions"] = [[i for i, x in enumerate(r) if x == mask] for r in rows]
            return examples, counts
        texts = [pieces.cut(text) for row in zip(*chunk.texts, strict=True) for text in row]
        encode, closing = self.tokenizing.backend.encode_batch_fast, self.tokenizing.frame[1]
        stream: list[int] = []
        for encodings in pieces.encode(encode, texts, add_special_tokens=False):
            for encoding in encodings:
                stream += encoding.ids
            stream += closing  # which parts this text from the next
        return stream, counts

    @functools.cached_property
    def _room(self) -> int:
        return self.window_length - sum(map(len, self.tokenizing.frame))

    def _blocks(self, stream: list[int]) -> Examples:
        (opening, closing), room = self.tokenizing.frame, self._room
        blocks = [opening + stream[i : i + room] + closing for i in range(0, len(stream), room)]
        return {"input_ids": blocks, "token_type_ids": [[0] * len(block) for block in blocks]}

    def _premasked(self, chunk: Chunk, counts: Counter[str]) -> Examples:
        examples = self.tokenizing.encode(chunk, counts)
        examples.update(positions=[], labels=[])
        uncut = self.tokenizing.token_ids(chunk).sizes
        for index, row in enumerate(examples["input_ids"]):
            positions, ids = _masked(chunk, index)
            kept = positions < len(row) - (len(row) < uncut[index])
            examples["positions"].append(positions[kept].tolist())
            examples["labels"].append(ids[kept].tolist())
        return examples

    def workload(self, lengths: Mapping[int, int], positions: Mapping[int, int]) -> Workload:
        if positions:
            return super().workload(lengths, positions)
        share = self.config.task.mlm_probability
        return Workload(lengths, share, math.ceil(share * max(lengths)), most_share=share)

    def full_workload(self) -> Workload:
        return self.workload({self.window_length: 1}, {})  # only the masked are scored

    def targets(self, manifest: Manifest) -> Targets:
        import tensorflow as tf

        from tpukit.data.masking import Masking
        from tpukit.data.packing import Batch

        def given(features: Features, seed: tf.Tensor) -> Batch:
            positions = features["positions"]
            labels = tf.cast(features.get("labels", 0 * positions).values, tf.int32)
            return Batch(features["input_ids"], features["token_type_ids"], positions, labels)

        if "positions" in manifest.features:
            return given
        options = self.config.task
        return Masking(
            options.mlm_probability,
            self._mask_id,
            self.tokenizing.special_ids,
            self.tokenizing.backend.get_vocab_size(),
            self.tokenizing.word_starts() if options.whole_word_mask else None,
        )

    def output(self, logits: Tensor, rows: Tensors) -> Tensor:
        """The likeliest token and the true one: the logits are too many to bring back."""
        return ops.stack([ops.argmax(logits, -1), rows["labels"]], -1)

    def metrics(self, scored: Scored, manifest: Manifest) -> dict[str, float]:
        tally = Counter[str]()
        for _, tokens in scored:
            tally.update(examples=1, masked=len(tokens), right=int(np.equal(*tokens.T).sum()))
        return {"examples": tally["examples"], "accuracy": tally["right"] / max(tally["masked"], 1)}

    def from_loss(self, loss: float) -> dict[str, float]:
        return {"perplexity": math.exp(min(loss, 700))}

    def decode(self, scored: Scored) -> Iterator[dict[str, Any]]:
        decode = self.tokenizing.backend.decode
        for _, tokens in scored:
            yield {"prediction": [decode([id_], False).strip() for id_ in tokens[:, 0].tolist()]}

    @functools.cached_property
    def _mask_id(self) -> int:
        mask = getattr(self.tokenizing.tokenizer, "mask_token_id", None)
        if mask is None:
            raise UsageError("--task=mlm needs a tokenizer with a mask token. Check --tokenizer.")
        return mask


def _masked(chunk: Chunk, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions that are masked in an example, and the ids that they hide."""
    positions, ids, weights = (np.asarray(chunk.tokens[name][index]) for name in _PREMASKED)
    return positions[weights > 0], ids[weights > 0]


TASK = MaskedLM

"""Masked language modelling (Devlin et al. 2019): predict the tokens that were hidden."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.data.chunk import Chunk
from tpukit.data.labels import LabelSurvey
from tpukit.data.manifest import Manifest
from tpukit.data.shards import Examples
from tpukit.data.threads import map_ahead
from tpukit.errors import UsageError
from tpukit.models.spec import MASKED_LM
from tpukit.planner.workload import Workload
from tpukit.tasks.base import Scored, Task, cross_entropy

if TYPE_CHECKING:
    import tensorflow as tf

    from tpukit.data.packing import Batch
    from tpukit.data.pipeline import Features, Targets

_PREMASKED = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")


class MaskedLM(Task):
    name = "mlm"
    head = MASKED_LM
    metric_names = ("accuracy", "perplexity")
    label_form = "none"
    needs_labels = False

    @property
    def settings(self) -> dict[str, Any]:
        extra = {"line_by_line": self.config.task.line_by_line, "predicting": self.predicting}
        return {**super().settings, **extra}

    @property
    def outputs(self) -> int:
        return self.spec.vocab_size

    def fits_checkpoint(self) -> bool:
        if self.spec.config.get("tie_word_embeddings") is False:
            raise UsageError("--task=mlm needs a model whose head shares its word embeddings.")
        return super().fits_checkpoint() or self.spec.has_head("ForPreTraining")

    def encode(
        self, chunks: Iterable[Chunk], labels: LabelSurvey | None, counts: Counter[str]
    ) -> Iterator[Examples]:
        stream: list[int] = []
        room = self.tokenizing.max_length - 2
        for result, own in map_ahead(self._encode_chunk, chunks):
            counts.update(own)
            if isinstance(result, list):
                stream += result
                whole = len(stream) // room * room
                yield self._blocks(stream[:whole], room)
                del stream[:whole]
            else:
                yield result
        if stream[:-1]:
            yield self._blocks(stream[:-1], room)

    def _encode_chunk(self, chunk: Chunk) -> tuple[Examples | list[int], Counter[str]]:
        """Whole examples, or tokens that are still to be cut into blocks."""
        counts: Counter[str] = Counter()
        if _PREMASKED[0] in chunk.tokens:
            return self._premasked(chunk, counts), counts
        if self.predicting or self.config.task.line_by_line or not chunk.texts:
            examples = self.tokenizing.encode(chunk, counts)
            if self.predicting:  # fill in the mask tokens that the text already has
                rows, mask = examples["input_ids"], self._mask_id
                examples["positions"] = [[i for i, x in enumerate(r) if x == mask] for r in rows]
            return examples, counts
        texts = [text for row in zip(*chunk.texts, strict=True) for text in row]
        # Each text keeps its closing token, which parts it from the next.
        ids = (encoding.ids[1:] for encoding in self.tokenizing.backend.encode_batch_fast(texts))
        return list(itertools.chain.from_iterable(ids)), counts

    def _blocks(self, stream: list[int], room: int) -> Examples:
        opening, closing = self.tokenizing.backend.encode("").ids
        blocks = [[opening, *stream[i : i + room], closing] for i in range(0, len(stream), room)]
        return {"input_ids": blocks, "token_type_ids": [[0] * len(block) for block in blocks]}

    def _premasked(self, chunk: Chunk, counts: Counter[str]) -> Examples:
        plain = {name: rows for name, rows in chunk.tokens.items() if name not in _PREMASKED}
        uncut = [len(row) for row in plain["input_ids"]]
        examples = self.tokenizing.encode(dataclasses.replace(chunk, tokens=plain), counts)
        examples.update(positions=[], labels=[])
        for index, row in enumerate(examples["input_ids"]):
            positions, ids, weights = (np.asarray(chunk.tokens[k][index]) for k in _PREMASKED)
            was_cut = len(row) == self.tokenizing.max_length < uncut[index]
            kept = (weights > 0) & ((positions < len(row) - 1) | (not was_cut))
            positions, ids = positions[kept], ids[kept]
            for name, values, limit in zip(
                _PREMASKED, (positions, ids), (len(row), self.outputs), strict=False
            ):
                for value in values[(values < 0) | (values >= limit)]:
                    raise UsageError(
                        f"{chunk.where(index)}: {name} holds {value}, outside 0 to {limit - 1}."
                    )
            examples["positions"].append(positions.tolist())
            examples["labels"].append(ids.tolist())
        return examples

    def workload(self, lengths: Mapping[int, int], positions: Mapping[int, int]) -> Workload:
        if positions:
            return super().workload(lengths, positions)
        share = self.config.task.mlm_probability
        return Workload(lengths, share, math.ceil(share * max(lengths)))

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

    def loss(self, logits: tf.Tensor, rows: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        return cross_entropy(logits, rows["labels"]), 1.0

    def output(self, logits: tf.Tensor, rows: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """The likeliest token and the true one: the logits are too many to bring back."""
        import tensorflow as tf

        return tf.stack([tf.argmax(logits, -1, tf.int32), rows["labels"]], -1)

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


TASK = MaskedLM

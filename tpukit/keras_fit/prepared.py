"""Records as `tpukit train` reads them, padded: those of a prepared folder, or of any input."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tpukit import storage
from tpukit.data import ledger, pipeline, shards
from tpukit.data.manifest import Records, digest
from tpukit.data.packing import Batch
from tpukit.errors import UsageError
from tpukit.keras_fit.sources import Parse, Source
from tpukit.models.spec import IGNORED
from tpukit.tasks import Task
from tpukit.tasks.base import TaskWithClasses

_LEFT_OUT = ("bad", "unlabelled", "rejected", "empty", "blank", "loose")


class Prepared(Source):
    """Args:
    length: What the records are padded to. None: the longest.
    ordered: Prepares the same input to be scored, if that is at hand.
    """

    def __init__(
        self,
        records: Records,
        task: Task,
        seed: int,
        length: int | None,
        ordered: Callable[[], "Prepared"] | None = None,
    ) -> None:
        self._records, self._task, self._seed = records, task, seed
        self._ordered = ordered and functools.cache(ordered)
        self._manifest = manifest = records.manifest
        if "lengths" in manifest.features:
            raise UsageError(
                f"The examples of {records.name} have several texts or windows each, which only "
                "tpukit.train reads."
            )
        self._length = length or max(manifest.lengths)
        if (longest := max(manifest.lengths)) > self._length:
            raise UsageError(f"{records.name} has {longest} tokens, over max_seq_length={length}.")
        self.name, self.examples, self.survey = records.name, records.examples, manifest.labels
        self.stored = tf.data.TFRecordDataset(records.paths)
        self.assumed_task = None if task.config.task.task else task.name

    def fingerprint(self) -> str:
        if self._task.needs_labels:
            return self._manifest.digest
        options = self._task.config.task
        return digest([self._manifest.digest, options.mlm_probability, options.whole_word_mask])

    def shuffled(self, epoch: tf.Tensor) -> tf.data.Dataset:
        return pipeline.shuffled_epoch(self._records, self._seed, epoch, tf.constant(0, tf.int64))

    def in_order(self) -> tf.data.Dataset:
        if not self._manifest.shuffled or self._order_is_lost:
            return self.stored
        (order,) = shards.shuffled([[b"%d" % n for n in range(self._records.examples)]], os.curdir)
        everything = self.stored.batch(self.examples).get_single_element()
        places = np.argsort(list(map(int, order)))
        return tf.data.Dataset.from_tensor_slices(tf.gather(everything, places))

    @functools.cached_property
    def misfit(self) -> str | None:
        manifest = self._manifest
        if manifest.shuffled and self._order_is_lost:
            return f"its records were shuffled, and are over {shards.PILE_BYTES >> 20} MiB"
        if left_out := ledger.describe({kind: manifest.counts.get(kind, 0) for kind in _LEFT_OUT}):
            return f"it was prepared with {', '.join(left_out)}"
        if not self._task.needs_labels:
            return "its tokens are masked at random"
        if "input" in manifest.features:
            inputs = {record["input"][0] for record in self._records}
            return "long examples were cut into windows" if len(inputs) != self.examples else None
        return None

    def for_scoring(self) -> Source:
        return self._ordered() if self._ordered else self

    def parser(self, classes: tuple[str, ...], listed: bool) -> Parse:
        task = self._task
        if self.survey and isinstance(task, TaskWithClasses):
            options = dataclasses.replace(task.config.task, labels=classes if listed else ())
            config = dataclasses.replace(task.config, task=options)
            task = dataclasses.replace(task, config=config, classes=classes, keep_head=False)
        targets = task.targets(self._manifest)
        has_labels = "labels" in self._manifest.features or not task.needs_labels

        def parse(number: tf.Tensor, serialized: tf.Tensor) -> Any:
            # Masks follow from the batch itself, so each epoch has its own and a resumed run too.
            content = tf.strings.to_hash_bucket_fast(tf.strings.reduce_join(serialized), 2**62)
            key = tf.stack([content + self._seed, number])
            batch = targets(pipeline.parse(self._records, serialized), key)
            padded = self._features(batch), self._labels(batch)
            sized = tf.nest.map_structure(
                lambda x: tf.ensure_shape(x, [serialized.shape[0], *x.shape[1:]]), padded
            )
            return sized if has_labels else sized[0]

        return parse

    @functools.cached_property
    def _order_is_lost(self) -> bool:
        """Few records are shuffled at one stroke, in an order that depends only on their number."""
        sizes = itertools.accumulate(map(storage.size, self._records.paths))
        return any(size > shards.PILE_BYTES for size in sizes)

    def _features(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Those that the tokenizer gives, or without one all three."""
        tokenizer = self._task.tokenizing.tokenizer
        features = {
            "input_ids": self._padded(batch.input_ids, getattr(tokenizer, "pad_token_id", 0) or 0),
            "attention_mask": self._padded(tf.ones_like(batch.input_ids), 0),
        }
        if tokenizer is None or "token_type_ids" in tokenizer.model_input_names:
            features["token_type_ids"] = self._padded(batch.token_type_ids, 0)
        return features

    def _labels(self, batch: Batch) -> Any:
        """As transformers' models take them."""
        head = self._task.head
        if head.reads == "first":
            return batch.labels
        places = tf.stack([batch.positions.value_rowids(), batch.positions.values], 1)
        size = batch.input_ids.nrows()
        if head.reads == "some":
            blank = tf.ensure_shape(tf.fill([size, self._length], IGNORED), [None, self._length])
            return tf.tensor_scatter_nd_update(blank, places, batch.labels)
        marks = tf.scatter_nd(places, batch.labels, [size, self._length, len(head.labels)])
        found = tf.where(tf.reduce_max(marks, 1) > 0, tf.argmax(marks, 1, tf.int32), IGNORED)
        return {f"{name}_positions": found[:, index] for index, name in enumerate(head.labels)}

    def _padded(self, x: tf.RaggedTensor, filler: int) -> tf.Tensor:
        return tf.cast(x, tf.int32).to_tensor(filler, shape=[None, self._length])

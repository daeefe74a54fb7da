"""Other people's TFRecords of numbers, which are streamed as they are, whatever their size."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tpukit import storage
from tpukit.data import tfrecord
from tpukit.data.manifest import digest
from tpukit.data.readers import patterns_in
from tpukit.data.readers.records import IS_REAL, holds_records, is_gzipped, parse_features
from tpukit.data.readers.streams import open_bytes
from tpukit.errors import UsageError
from tpukit.keras_fit.sources import Parse, Source
from tpukit.models.spec import IGNORED

_SHUFFLE_RECORDS = 10_000
_FILES_AT_ONCE = 16
_GIVE_A_TOKENIZER = "Give tokenizer=, and tpukit.dataset reads whatever tpukit.train does."
_SAMPLE = 1000
_TYPES = {"int64_list": tf.int64, "float_list": tf.float32}
_USUAL_NAMES = {
    **dict.fromkeys(("label", "label_id", "label_ids"), "labels"),
    **dict.fromkeys(("segment_ids", "input_type_ids"), "token_type_ids"),
    "input_mask": "attention_mask",
    "input_word_ids": "input_ids",
}


class Foreign(Source):
    """`readable` gives the paths from which tf.data is to read some files."""

    def __init__(
        self,
        patterns: str,
        readable: Callable[[list[str]], list[str]],
        seed: int,
        length: int | None,
    ) -> None:
        matches = [match for part in patterns_in(patterns) for match in storage.glob(part)]
        paths = [path for match in matches for path in storage.walk(match) or [match]]
        if not paths or (storage.size(paths[0]) and not holds_records(paths[0])):
            raise UsageError(f"{next(iter(paths), patterns)} is not TFRecords. {_GIVE_A_TOKENIZER}")
        self.name, self._paths, self._seed = patterns, readable(paths), seed
        self._schema = Schema.of_files(self._paths, length)
        self.stored = self._read(self._paths)

    def fingerprint(self) -> str:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            return digest(list(pool.map(storage.fingerprint, self._paths)))

    def shuffled(self, epoch: tf.Tensor) -> tf.data.Dataset:
        """Through a buffer, since nobody has shuffled them."""
        key, paths = tf.stack([tf.constant(self._seed, tf.int64), epoch]), tf.constant(self._paths)
        order = tf.random.experimental.stateless_shuffle(paths, key, alg="philox")
        mixed = tf.data.Dataset.from_tensor_slices(order).interleave(self._read, _FILES_AT_ONCE)
        own = tf.random.stateless_uniform([], key, 1, tf.int32.max, tf.int64, alg="philox")
        # `shuffle` would mix in the script's global seed, and fails if that is 0.
        tf.compat.v1.get_default_graph().seed = None
        return mixed.shuffle(_SHUFFLE_RECORDS, own, reshuffle_each_iteration=False)

    def parser(self, classes: tuple[str, ...], listed: bool) -> Parse:
        return lambda _, serialized: self._schema.parse(serialized)

    def _read(self, paths: Any) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(paths, self._schema.compression)
        return records.filter(self._schema.is_real) if self._schema.has_filler else records


@dataclasses.dataclass(frozen=True)
class Schema:
    """What the records hold, and how a batch of them becomes a model's input.

    Attributes:
        types: The numeric features. Strings are left out, as a TPU cannot take them.
        sizes: The number of values in each feature that always has the same number.
        length: What the others are padded to. None: the longest in each batch.
    """

    types: Mapping[str, tf.DType]
    sizes: Mapping[str, int]
    length: int | None
    compression: str
    has_filler: bool

    @classmethod
    def of_files(cls, paths: Sequence[str], length: int | None) -> "Schema":
        """Judges by the first records. A later one that differs stops the run with its name."""
        types, sizes = {}, collections.defaultdict(set)
        for features in itertools.islice(_features(paths), _SAMPLE):
            for name, feature in features.items():
                if (kind := feature.WhichOneof("kind")) in _TYPES:
                    types[name] = _TYPES[kind]
                    sizes[name].add(len(getattr(feature, kind).value))
        has_filler = types.pop(IS_REAL, None) is not None
        if not types:
            raise UsageError(
                f"{paths[0]} holds no records with numbers in them, such as input_ids. "
                + _GIVE_A_TOKENIZER
            )
        fixed = {name: min(sizes[name]) for name in types if len(sizes[name]) == 1}
        if length:  # a length that has not varied so far still may
            tokens = sizes.get("input_ids") or sizes.get("input_word_ids")
            fixed = {name: size for name, size in fixed.items() if {size} != tokens}
        compression = "GZIP" if is_gzipped(paths[0]) else ""
        return cls(types, fixed, length, compression, has_filler)

    def is_real(self, record: tf.Tensor) -> tf.Tensor:
        marker = {IS_REAL: tf.io.FixedLenFeature([], tf.int64, default_value=1)}
        return tf.io.parse_single_example(record, marker)[IS_REAL] != 0

    def parse(self, serialized: tf.Tensor) -> Any:
        layout = {name: self._layout(name) for name in self.types}
        parsed = tf.io.parse_example(serialized, layout)
        features = {_usual_name(name, parsed): x for name, x in parsed.items()}
        if isinstance(ids := features.get("input_ids"), tf.RaggedTensor):
            features.setdefault("attention_mask", tf.ones_like(ids))
        for name, x in features.items():
            x = self._padded(name, x) if isinstance(x, tf.RaggedTensor) else x
            x = tf.cast(x, tf.int32) if x.dtype == tf.int64 else x
            features[name] = tf.ensure_shape(x, [serialized.shape[0], *x.shape[1:]])
        if (labels := features.pop("labels", None)) is None:
            return features
        return features, labels

    def _layout(self, name: str) -> Any:
        if (size := self.sizes.get(name)) is None:
            return tf.io.RaggedFeature(self.types[name])
        return tf.io.FixedLenFeature([] if size == 1 else [size], self.types[name])

    def _padded(self, name: str, x: tf.RaggedTensor) -> tf.Tensor:
        if self.length:
            message = f"A record's {name} is longer than max_seq_length."
            tf.debugging.assert_less_equal(tf.cast(x.row_lengths(), tf.int32), self.length, message)
        filler = tf.cast(IGNORED if name == "labels" else 0, x.dtype)
        return x.to_tensor(filler, shape=[None, self.length])


def _features(paths: Sequence[str]) -> Iterator[Any]:
    for path in paths:
        with open_bytes(path) as stream:
            for number, payload in enumerate(tfrecord.read_records(stream, path), 1):
                yield parse_features(payload, path, number)


def _usual_name(name: str, names: Mapping[str, Any]) -> str:
    usual = _USUAL_NAMES.get(name, name)
    return name if usual in names else usual

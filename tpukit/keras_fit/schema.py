"""What a set of TFRecords holds, and how a batch of them becomes a model's input."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpukit.data import tfrecord
from tpukit.data.manifest import Records
from tpukit.data.readers.records import IS_REAL, is_gzipped, parse_features
from tpukit.data.readers.streams import open_bytes
from tpukit.errors import UsageError
from tpukit.models.spec import IGNORED

_SAMPLE = 1000
_TYPES = {"int64_list": tf.int64, "float_list": tf.float32}
_USUAL_NAMES = {
    **dict.fromkeys(("label", "label_id", "label_ids"), "labels"),
    **dict.fromkeys(("segment_ids", "input_type_ids"), "token_type_ids"),
    "input_mask": "attention_mask",
    "input_word_ids": "input_ids",
}


@dataclasses.dataclass(frozen=True)
class Schema:
    """Attributes:
    types: The numeric features. Strings are left out, as a TPU cannot take them.
    sizes: The number of values in each feature that always has the same number.
    length: What the others are padded to. None: the longest in each batch.
    classes: For prepared records, the class of each id that they hold.
    """

    types: Mapping[str, tf.DType]
    sizes: Mapping[str, int]
    length: int | None
    classes: Sequence[int] | None = None
    compression: str = ""
    has_filler: bool = False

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
                f"{paths[0]} holds no records with numbers in them, such as input_ids."
            )
        fixed = {name: min(sizes[name]) for name in types if len(sizes[name]) == 1}
        if length:  # a length that has not varied so far still may
            tokens = sizes.get("input_ids") or sizes.get("input_word_ids")
            fixed = {name: size for name, size in fixed.items() if {size} != tokens}
        compression = "GZIP" if is_gzipped(paths[0]) else ""
        return cls(types, fixed, length, None, compression, has_filler)

    @classmethod
    def of_prepared(cls, records: Records, length: int | None) -> "Schema":
        manifest = records.manifest
        if (task := manifest.settings["task"]) not in ("classification", "regression"):
            raise UsageError(
                f"{records.name} was prepared for --task={task}, which only tpukit.train reads. "
                "tpukit.dataset takes prepared records for classification and regression."
            )
        types = {name: tf.as_dtype(kind) for name, kind in manifest.features.items()}
        return cls(types, {"labels": 1}, length or max(manifest.lengths))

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
        return features, labels if self.classes is None else tf.gather(self.classes, labels)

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

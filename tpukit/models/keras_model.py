"""The trainer's network as an ordinary Keras 3 model, in place of `TFAutoModelFor...`."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tpukit.errors import UsageError
from tpukit.models.export import export
from tpukit.models.layers import Mode
from tpukit.models.network import Network
from tpukit.models.spec import IGNORED, MASKED_LM, SEQUENCE, SPAN, TOKEN, Architecture, ModelSpec

HEADS = {  # the head, and transformers' problem_type
    "classification": (SEQUENCE, "single_label_classification"),
    "regression": (SEQUENCE, "regression"),
    "multilabel": (SEQUENCE, "multi_label_classification"),
    "tagging": (TOKEN, None),
    "qa": (SPAN, None),
    "mlm": (MASKED_LM, None),
}
_BY_TOKEN = ("tagging", "mlm")
_SPAN_LABELS = {"start_logits": "start_positions", "end_logits": "end_positions"}


@keras.saving.register_keras_serializable("tpukit")
class PretrainedModel(keras.Model):
    """Maps a tokenizer's padded dict to float32 logits; for "qa", to a dict of two.

    As with transformers' TF models, `compile` needs no loss, and labels may be in the input dict.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        task: str,
        labels: Sequence[str],
        lora_rank: int = 0,
        seed: int = 42,
        network: Network | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        spec, head = ModelSpec.from_config(config), HEADS[task][0]
        outputs = {SPAN: 2, MASKED_LM: spec.vocab_size}.get(head, len(labels))
        self.task, self.labels, self.seed = task, tuple(labels), seed
        self.architecture = Architecture(spec, head, outputs, lora_rank)
        self.network = network or Network(self.architecture, self.compute_dtype)
        self.seeds = keras.random.SeedGenerator(seed)
        self.recompute_policy = "none"
        self.built = True

    @classmethod
    def around(cls, network: Network, task: str, labels: Sequence[str]) -> "PretrainedModel":
        """Shares the weights of a network that the trainer built."""
        named = labels if network.architecture.head in (SEQUENCE, TOKEN) else ()
        rank = network.architecture.lora_rank
        return cls(network.spec.config, task, named, rank, network=network, dtype="float32")

    def call(self, inputs: Any, training: bool = False) -> Any:
        rows, head = self._rows(inputs), self.architecture.head
        mode = Mode(self._next_seed(), self.recompute_policy) if training else Mode()
        logits = self.network(rows, mode=mode)
        if head == SPAN:  # an answer is never in the padding
            logits = tf.where(rows["example_ids"][..., None] > 0, logits, -1e9)
            return dict(zip(_SPAN_LABELS, tf.unstack(logits, axis=-1), strict=True))
        return logits[:, 0] if head == SEQUENCE else logits

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kw: Any) -> None:
        if loss is None and self.task == "qa" and not args:
            kw.setdefault("loss_weights", dict.fromkeys(_SPAN_LABELS, 0.5))
        super().compile(optimizer, self._usual_loss() if loss is None else loss, *args, **kw)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> tf.Tensor:
        return super().compute_loss(x, self._targets(x, y), y_pred, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        y = self._targets(x, y)
        # The loss's ignore_class reaches no metric.
        if self.task in _BY_TOKEN and len(y.shape) == 2:
            y_pred = tf.identity(y_pred)
            y_pred._keras_mask = tf.not_equal(y, IGNORED)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def save_pretrained(self, folder: str, tokenizer: Any | None = None) -> None:
        """Writes a folder, on a disk or in a bucket, that transformers loads in PyTorch."""
        head, problem_type = HEADS[self.task]
        config: dict[str, Any] = {
            "architectures": [self.architecture.spec.family.architecture + head],
            "problem_type": problem_type,
        }
        if self.labels:
            config["id2label"] = dict(enumerate(self.labels))
            config["label2id"] = {name: index for index, name in enumerate(self.labels)}
        notes = {"task": self.task}
        export(str(folder), self.network, tokenizer, config, notes, keep_tokenizer=True)

    def get_config(self) -> dict[str, Any]:
        return {
            "config": dict(self.architecture.spec.config),
            "task": self.task,
            "labels": list(self.labels),
            "lora_rank": self.architecture.lora_rank,
            "seed": self.seed,
            "name": self.name,
            "dtype": self.dtype_policy.name,
        }

    def _rows(self, inputs: Any) -> dict[str, tf.Tensor]:
        """The encoder's packed rows, with one example in each."""
        spec = self.architecture.spec
        if not isinstance(inputs, Mapping):
            names = ("input_ids", "attention_mask", "token_type_ids")
            inputs = dict(zip(names, tf.nest.flatten(inputs), strict=False))
        ids = tf.cast(inputs["input_ids"], tf.int32)
        limit = f"The model takes {spec.max_length} tokens at most. Tokenize with truncation=True."
        if ids.shape[1] is None:
            tf.debugging.assert_less_equal(tf.shape(ids)[1], spec.max_length, limit)
        elif ids.shape[1] > spec.max_length:
            raise UsageError(f"The input has {ids.shape[1]} tokens. {limit}")
        ones = tf.ones_like(ids)
        real = tf.cast(inputs.get("attention_mask", ones), tf.int32)
        rows = {
            "input_ids": ids,
            "token_type_ids": tf.cast(inputs.get("token_type_ids", ones * 0), tf.int32),
            "example_ids": real,
            "position_ids": tf.cumsum(real if spec.family.positions_follow_padding else ones, 1)
            - 1,
        }
        if self.architecture.head == SEQUENCE:
            first = tf.argmax(real, 1, tf.int32)  # any padding may be on the left
            rows.update(picks=first[:, None], slot_examples=ones[:, :1])
        return rows

    def _next_seed(self) -> tf.Tensor:
        """Differs between replicas, whose generators all hold the same state."""
        context = tf.distribute.get_replica_context()
        replica = context.replica_id_in_sync_group if context else 0
        seed = tf.cast(self.seeds.next(), tf.int64)
        return tf.random.experimental.stateless_fold_in(seed, tf.cast(replica, tf.int64), "philox")

    def _targets(self, x: Any, y: Any) -> Any:
        given = x if y is None else y
        if not isinstance(given, Mapping):
            return y
        if self.task == "qa":
            return {ours: given.get(ours, given.get(name)) for ours, name in _SPAN_LABELS.items()}
        if "labels" not in given:
            raise UsageError("There are no labels. Give (inputs, labels), or an input 'labels'.")
        return given["labels"]

    def _usual_loss(self) -> Any:
        losses = keras.losses
        if self.task == "regression":
            return losses.MeanSquaredError()
        if self.task == "multilabel":
            return losses.BinaryCrossentropy(from_logits=True)
        ignored = IGNORED if self.task in _BY_TOKEN else None
        loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored)
        return dict.fromkeys(_SPAN_LABELS, loss) if self.task == "qa" else loss

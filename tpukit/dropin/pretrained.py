"""The trainer's encoder as an ordinary Keras 3 model, in place of `TFAutoModelFor...`."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tpukit.config import Config
from tpukit.console import say
from tpukit.data.labels import are_unnamed
from tpukit.dropin.schema import IGNORED
from tpukit.errors import UsageError
from tpukit.models.export import export
from tpukit.models.layers import Mode
from tpukit.models.network import Network
from tpukit.models.source import ModelSource
from tpukit.models.spec import MASKED_LM, SEQUENCE, SPAN, TOKEN, Architecture, ModelSpec, read_spec

_TASKS = {  # the head, and transformers' problem_type
    "classification": (SEQUENCE, "single_label_classification"),
    "regression": (SEQUENCE, "regression"),
    "multilabel": (SEQUENCE, "multi_label_classification"),
    "tagging": (TOKEN, None),
    "qa": (SPAN, None),
    "mlm": (MASKED_LM, None),
}
_BY_TOKEN = ("tagging", "mlm")
_SPAN_LABELS = {"start_logits": "start_positions", "end_logits": "end_positions"}


def from_pretrained(
    model: str,
    task: str = "classification",
    *,
    num_labels: int | None = None,
    labels: Sequence[str] | None = None,
    revision: str | None = None,
    ignore_mismatched_sizes: bool = False,
    lora_rank: int = 0,
    seed: int = 42,
    **config_overrides: Any,
) -> "PretrainedModel":
    """Loads a Hub id, a folder or a gs:// URL. Call it within the strategy's scope.

    Args:
        task: "classification", "regression", "multilabel", "tagging", "qa" or "mlm".
        num_labels: The number of outputs. A fine-tuned model has its own.
        labels: Their names, in id order.
        ignore_mismatched_sizes: Start a new head if the model's own has another size.
        seed: For a new head, and for dropout.
        config_overrides: Keys of config.json, such as `hidden_dropout_prob=0.0`.
    """
    if task not in _TASKS:
        raise UsageError(f"task must be one of {', '.join(_TASKS)}, not {task!r}.")
    if num_labels is not None and (
        num_labels < 1 or num_labels != len(labels or range(num_labels))
    ):
        raise UsageError(f"num_labels={num_labels} must be positive, and agree with any labels.")
    source = ModelSource(str(model), revision, Config.from_options().cache_dir)
    spec = read_spec(source, {key: str(value) for key, value in config_overrides.items()})
    head = _TASKS[task][0]

    keep_head, names = spec.has_head(head), []
    if head in (SEQUENCE, TOKEN):
        own = spec.label_names
        usual = 1 if task == "regression" else 2
        inherits = task != "regression" or spec.config.get("problem_type") == "regression"
        size = num_labels or len(labels or ()) or (len(own) if keep_head and inherits else usual)
        if keep_head and size != len(own) and not ignore_mismatched_sizes:
            raise UsageError(
                f"{model} was trained with {len(own)} labels, not {size}. To start a new head, "
                "pass ignore_mismatched_sizes=True."
            )
        keep_head &= size == len(own)
        renamed = labels and list(map(str.casefold, labels)) != list(map(str.casefold, own))
        if keep_head and renamed and not are_unnamed(own):
            if not ignore_mismatched_sizes:
                raise UsageError(
                    f"{model} was trained with the labels {', '.join(own)}, in that order. To "
                    "start a new head, pass ignore_mismatched_sizes=True."
                )
            keep_head = False
        names = list(labels or (own if keep_head else (f"LABEL_{i}" for i in range(size))))

    loaded = PretrainedModel(spec.config, task, names, lora_rank, seed)
    drawn = loaded.network.load(source, keep_head, seed)
    if any(name.startswith("head/") for name in drawn):
        say(f"{model} has no trained head for {task}, so it starts with a new one.")
    return loaded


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
        spec, head = ModelSpec.from_config(config), _TASKS[task][0]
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
        head, problem_type = _TASKS[self.task]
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
        if (ids.shape[1] or 0) > spec.max_length:
            raise UsageError(
                f"The input has {ids.shape[1]} tokens, and the model takes {spec.max_length} at "
                "most. Tokenize with truncation=True."
            )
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
            rows.update(picks=ones[:, :1] * 0, slot_examples=ones[:, :1])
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

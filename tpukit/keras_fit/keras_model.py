"""The trainer's network as an ordinary Keras 3 model, in place of `TFAutoModelFor...`."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tpukit.devices import backends
from tpukit.engines.tensorflow.compilers import OpByOp
from tpukit.errors import UsageError
from tpukit.hub.export import export
from tpukit.keras_fit import feeding, seeds, token_checks
from tpukit.keras_fit.patching import replaced
from tpukit.models import padded
from tpukit.models.architecture import Architecture
from tpukit.models.heads import HEADS
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.spec import IGNORED, ModelSpec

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
        spec, kind = ModelSpec.from_config(config), HEADS[task]
        self.task, self.labels, self.seed = task, tuple(labels), seed
        self.architecture = Architecture(
            kind(spec, self.labels) if kind.takes_labels else kind(spec), lora_rank
        )
        self.network = network or Network(self.architecture, self.compute_dtype)
        self.seeds = keras.random.SeedGenerator(seed)
        self.recompute_policy = "none"
        self.began_with_new_head = False
        self.built = True

    @classmethod
    def around(cls, network: Network) -> "PretrainedModel":
        """Shares the weights of a network that the trainer built."""
        head, rank = network.architecture.head, network.architecture.lora_rank
        if head.task not in HEADS:
            raise UsageError(
                "A .keras file cannot hold a search model. Use tpukit.callbacks.SavePretrained."
            )
        labels = head.labels if head.takes_labels else ()
        return cls(network.spec.config, head.task, labels, rank, network=network, dtype="float32")

    @property
    def has_trained_head(self) -> bool:
        updates = getattr(getattr(self, "optimizer", None), "iterations", None)
        return not self.began_with_new_head or (updates is not None and updates.numpy() > 0)

    def call(self, inputs: Any, training: bool = False) -> Any:
        backends.require_tensorflow("Calling a PretrainedModel")
        tokens = token_checks.tokens_of(inputs)
        is_valid = token_checks.check(*tokens, self.architecture.spec)
        rows = padded.rows_of(self.architecture, *tokens)
        mode = Mode(OpByOp(), *(self._next_seed(), self.recompute_policy) if training else ())
        logits = self.network(rows, mode=mode) + tf.where(is_valid, 0.0, float("nan"))
        return padded.outputs_of(self.architecture, logits, rows["example_ids"])

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        x = feeding.vetted(x, self, "fit")
        if isinstance(data := kwargs.get("validation_data"), tuple | list):
            feeding.vetted(data[0], self, "evaluate")
        elif data is not None:
            kwargs["validation_data"] = feeding.vetted(data, self, "evaluate")
        return super().fit(x, *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("_use_cached_eval_dataset"):  # that is `fit`, validating
            x = feeding.vetted(x, self, "evaluate")
        with replaced(self, _maybe_symbolic_build=self._build_from_one_replica):
            return super().evaluate(x, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(feeding.vetted(x, self, "predict"), *args, **kwargs)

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
        loss = super().compute_loss(x, self._targets(x, y), y_pred, sample_weight, training)
        # For a replica that got no example, Keras gives an empty tensor, whose mean is NaN.
        return tf.reduce_sum(loss) if loss.shape == (0,) else loss

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        y = self._targets(x, y)
        # The loss's ignore_class reaches no metric.
        if self.architecture.head.reads == "some" and len(y.shape) == 2:
            y_pred = tf.identity(y_pred)
            y_pred._keras_mask = tf.not_equal(y, IGNORED)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def save_pretrained(self, folder: str, tokenizer: Any | None = None) -> None:
        """Writes a folder, on a disk or in a bucket, that transformers loads in PyTorch."""
        head = self.architecture.head
        if head.takes_labels:  # which `fit` may have named since
            head = dataclasses.replace(head, labels=tuple(self.labels))
        config, notes = head.config(), {"task": self.task}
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

    def _build_from_one_replica(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras would average the replicas' parts of the first batch, which may differ in size."""
        if iterator is not None and self._distribute_strategy is not None:
            for *_, batches in itertools.islice(iterator, 1):
                data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(data_batch=data_batch)

    def _next_seed(self) -> tf.Tensor:
        return seeds.for_this_replica(tf.cast(self.seeds.next(), tf.int64))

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
        head = self.architecture.head
        loss = head.keras_loss(keras.losses)
        return dict.fromkeys(_SPAN_LABELS, loss) if head.reads == "all" else loss


class SavesAsPretrained(keras.callbacks.Callback):
    """In `tpukit.train`, a .keras file from ModelCheckpoint loads as a `PretrainedModel`."""

    def on_train_begin(self, logs: Any = None) -> None:
        network = self.model
        network.save = lambda path, **options: PretrainedModel.around(network).save(path, **options)

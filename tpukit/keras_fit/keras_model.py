"""The trainer's network as an ordinary Keras 3 model, in place of `TFAutoModelFor...`."""

import dataclasses
import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from tpukit.config import BACKENDS
from tpukit.errors import UsageError
from tpukit.hub.export import export
from tpukit.keras_fit import caveats, exporting, feeding, targets, token_checks
from tpukit.keras_fit.packed import dispatch
from tpukit.keras_fit.packed.sample import Sample
from tpukit.models import noise, padded
from tpukit.models.architecture import Architecture
from tpukit.models.heads import HEADS
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.ops import Tensor
from tpukit.models.spec import ModelSpec

if keras.backend.backend() not in BACKENDS:
    raise UsageError(f"tpukit needs Keras on TensorFlow or JAX, not {keras.backend.backend()}.")
Trainer: Any = importlib.import_module(
    f"tpukit.keras_fit.packed.on_{keras.backend.backend()}"
).Trainer


@keras.saving.register_keras_serializable("tpukit")
class PretrainedModel(Trainer):
    """Maps a tokenizer's padded dict to float32 logits; for "qa", to a dict of two.

    As with transformers' TF models, `compile` needs no loss, and labels may be in the input dict.
    `fit`, `evaluate` and `predict` pack each batch, and compute no padding.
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
        self.micro_batch_size: int | None = None  # these two override the plan
        self.recompute_policy = "auto"
        self.progress = dispatch.Progress()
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

    @property
    def real_tokens(self) -> int:
        """How many it has been trained on, in this process."""
        if not dispatch.is_unchanged(self, "train"):
            raise AttributeError("A step of the script's own does not count them.")
        return self.progress.real_tokens

    @property
    def planned_for(self) -> dict[str, Any]:
        """What the plan for training follows from, and with it dropout. A checkpoint keeps it."""
        return dataclasses.asdict(self.progress.training)

    @planned_for.setter
    def planned_for(self, saved: Mapping[str, Any]) -> None:
        self.progress.training = Sample(**{**saved, "lengths": tuple(saved["lengths"])})

    def call(self, inputs: Any, training: bool = False) -> Any:
        architecture, tokens = self.architecture, token_checks.tokens_of(inputs, ops)
        spoiler, real = self._checked(tokens), tokens[1]
        logits = self.network(padded.rows_of(architecture, *tokens), mode=self._mode(training))
        if architecture.head.reads == "some":  # as in a packed step, which has nothing there
            logits = ops.where(real[..., None] > 0, logits, 0.0)
        return padded.outputs_of(architecture, logits + spoiler, real)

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
        return super().evaluate(x, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(feeding.vetted(x, self, "predict"), *args, **kwargs)

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kw: Any) -> None:
        if loss is None and self.task == "qa" and not args:
            kw.setdefault("loss_weights", dict.fromkeys(targets.OF_SPANS, 0.5))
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
    ) -> Tensor:
        head = self.architecture.head
        pair = targets.for_loss(head, targets.find(head, x, y), y_pred)
        loss = super().compute_loss(x, *pair, sample_weight, training)
        # For a replica that got no example, Keras gives an empty tensor, whose mean is NaN.
        return ops.sum(loss) if loss.shape == (0,) else loss

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        head = self.architecture.head
        real = None if x is None else token_checks.named(x).get("attention_mask")
        pair = targets.for_metrics(head, targets.find(head, x, y), y_pred, real)
        with targets.maskable(self._compile_metrics, *pair):
            return super().compute_metrics(x, *pair, sample_weight)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Unless told otherwise, it takes the tokenizer's dict, in int64 and of any size."""
        if input_signature is None:
            names = token_checks.NAMES[: 3 if self.architecture.spec.type_vocab_size > 1 else 2]
            input_signature = [{x: keras.InputSpec("int64", (None, None), name=x) for x in names}]
        arguments = os.fspath(filepath), format, verbose, input_signature
        needs_jax = format == "xla_saved_model" or "jax2tf_kwargs" in kwargs
        if keras.backend.backend() != "jax" or needs_jax or not caveats.is_known(self.call):
            super().export(*arguments, **kwargs)
        else:
            uncompiled = PretrainedModel(**PretrainedModel.get_config(self), network=self.network)
            exporting.on_tensorflow(uncompiled, *arguments, **kwargs)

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

    def _checked(self, tokens: token_checks.Tokens) -> Tensor | float:
        """Raises now, or when the graph runs. XLA cannot, so this returns NaN for bad tokens."""
        spec = self.architecture.spec
        if not any(map(self._is_traced, tokens)):
            token_checks.check(tuple(map(ops.convert_to_numpy, tokens)), spec)  # type: ignore[arg-type]
            return 0.0
        rules = token_checks.rules(tokens, spec, ops)
        for message, holds in rules.items():
            self._assert(holds, message)
        return ops.where(ops.all(ops.stack(list(rules.values()))), 0.0, float("nan"))

    def _mode(self, training: bool) -> Mode:
        if not training:
            return Mode(self.compiler)
        seed, policy = self.seeds.next(), self.recompute_policy
        own = noise.seed_of(seed[0], seed[1], self._replica())
        return Mode(self.compiler, own, "none" if policy == "auto" else policy)

    def _usual_loss(self) -> Any:
        head = self.architecture.head
        loss = head.keras_loss(keras.losses)
        return dict.fromkeys(targets.OF_SPANS, loss) if head.reads == "all" else loss


class SavesAsPretrained(keras.callbacks.Callback):
    """In `tpukit.train`, a .keras file from ModelCheckpoint loads as a `PretrainedModel`."""

    def on_train_begin(self, logs: Any = None) -> None:
        network = self.model
        network.save = lambda path, **options: PretrainedModel.around(network).save(path, **options)

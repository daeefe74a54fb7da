"""The train step of transformers 4's TF models, which finds its labels and has its own losses."""

import contextlib
import functools
import inspect
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from tpukit.errors import UsageError
from tpukit.keras_fit.legacy.tf_keras import TfKeras
from tpukit.keras_fit.lines.base import Scored
from tpukit.keras_fit.losses import Share
from tpukit.keras_fit.patching import replaced
from tpukit.models.architecture import Architecture
from tpukit.models.families import FAMILIES
from tpukit.models.heads import HEADS, Tagger
from tpukit.models.spec import ModelSpec

_BY_TOKEN = ("TFTokenClassificationLoss", "TFCausalLanguageModelingLoss")  # masked LM is the latter
_BY_EXAMPLE = (
    *("TFSequenceClassificationLoss", "TFQuestionAnsweringLoss"),
    *("TFMultipleChoiceLoss", "TFNextSentencePredictionLoss"),
)


class HuggingFace(TfKeras):
    step_module = "transformers.modeling_tf_utils"

    def forward(self, batch: Any, share: Share, training: bool) -> Scored:
        model, built_in = self.model, _built_in_loss(self.model)
        with contextlib.ExitStack() as stack:
            if built_in and built_in not in _BY_EXAMPLE:
                weighted = keras.utils.unpack_x_y_sample_weight(batch)[2] is not None
                if built_in not in _BY_TOKEN or weighted or model.config.tf_legacy_loss:
                    raise UsageError(
                        "tpukit.accumulate cannot split the built-in loss of "
                        f"{type(model).__name__}{' with sample weights' * weighted} exactly. "
                        "Pass a loss to compile()."
                    )
                shared = functools.partial(_token_mean, model.hf_compute_loss, share)
                stack.enter_context(replaced(model, hf_compute_loss=shared))
            rehearsal = _Rehearsal(model, training)
            type(model).train_step(rehearsal, batch)
        return rehearsal.found["loss"], lambda: model.compiled_metrics.update_state(
            *rehearsal.found["outputs"]
        )

    @property
    def counts_examples(self) -> bool:
        """A built-in mean over the labelled tokens counts each batch as one."""
        accumulates = hasattr(inspect.unwrap(self.model.train_step), "accumulates")
        return accumulates or _built_in_loss(self.model) not in _BY_TOKEN

    @property
    def architecture(self) -> Architecture | None:
        config, name = self.model.config, type(self.model).__name__
        if config.model_type not in FAMILIES:
            return None
        head = next((each for each in HEADS.values() if name.endswith(each.suffix)), Tagger)
        return Architecture(head.sized(ModelSpec.from_config(config.to_dict()), config.num_labels))


class _Rehearsal:
    """Passes for the model in its own train_step, and keeps what that would have acted on."""

    metrics = ()

    def __init__(self, model: Any, training: bool) -> None:
        self._model, self._training = model, training
        found: dict[str, Any] = {}
        self.found = found
        self.optimizer = SimpleNamespace(minimize=lambda loss, *_, **__: found.update(loss=loss))
        self.compiled_metrics = SimpleNamespace(update_state=lambda *x: found.update(outputs=x))

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._model(*inputs, **{**options, "training": self._training})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)  # the names of the labels are read from the class


def _built_in_loss(model: Any) -> str | None:
    """The class that defines the loss in use, or None if `compile` was given one."""
    if not getattr(model, "_using_dummy_loss", False):
        return None
    owners = (base for base in type(model).__mro__ if "hf_compute_loss" in vars(base))
    return next(owners, type(model)).__name__


def _token_mean(built_in: Any, share: Share, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    count = tf.reduce_sum(tf.cast(labels >= 0, tf.float32))
    labels = tf.where(count > 0, labels, tf.zeros_like(labels))  # or the mean would be 0 / 0
    return share.mean(tf.cast(built_in(labels, logits), tf.float32) * count, count)

"""The train step of transformers 4's TF models, which finds its labels and has its own losses."""

import contextlib
import functools
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from tpukit.errors import UsageError
from tpukit.keras_fit.legacy.tf_keras import TfKeras
from tpukit.keras_fit.lines import Scored
from tpukit.keras_fit.losses import Share
from tpukit.keras_fit.patching import replaced

_BY_TOKEN = ("TFTokenClassificationLoss", "TFCausalLanguageModelingLoss")  # masked LM is the latter
_BY_EXAMPLE = (
    *("TFSequenceClassificationLoss", "TFQuestionAnsweringLoss"),
    *("TFMultipleChoiceLoss", "TFNextSentencePredictionLoss"),
)


def averages_over_tokens(model: Any) -> bool:
    """Whether `model` trains on a built-in loss that is one mean over the labelled tokens."""
    return _built_in_loss(model) in _BY_TOKEN


class HuggingFace(TfKeras):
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

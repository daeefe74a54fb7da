"""Says where a batch in parts may not give the update of the whole batch, or refuses."""

import warnings
from typing import Any

from tpukit.errors import UsageError
from tpukit.keras_fit.calls import is_a

_KNOWN_PACKAGES = ("keras", "tf_keras", "transformers", "tpukit")


class InexactWarning(UserWarning):
    """Splitting the batch changes the result, or tpukit cannot tell that it does not."""


def check_compute_loss(model: Any) -> None:
    if not is_known(type(model).compute_loss):
        _warn(
            f"{type(model).__name__} has a compute_loss of its own. The update is exact only if "
            "what that adds is a mean over the examples, or depends on the weights alone."
        )


def check_layers(model: Any, micro_batch_statistics: bool) -> None:
    layers = list(model._flatten_layers())
    for layer in layers:
        if getattr(layer, "stateful", False) and is_a(layer, "RNN"):
            raise UsageError(f"The batch cannot be split: {layer.name} keeps a state per example.")
    kinds = ("BatchNormalization", "BatchNormalizationBase", "SpectralNormalization")
    names = [layer.name for layer in layers if is_a(layer, *kinds) and layer.trainable]
    if names and not micro_batch_statistics:
        raise UsageError(
            f"Batch normalisation and its kin ({', '.join(names[:3])}) would take their statistics "
            "from each micro-batch, so the update would not be that of the whole batch. Set "
            "trainable=False on those layers, or accept that with "
            "tpukit.accumulate(..., micro_batch_statistics=True)."
        )


def check_added_losses(model: Any, averages_activity: bool) -> None:
    """Looks at what the last forward pass left."""
    for layer in model._flatten_layers():
        is_keras3 = hasattr(layer, "_get_own_losses")
        added = layer._get_own_losses() if is_keras3 else layer._eager_losses or layer._losses
        if added and not (layer.activity_regularizer and averages_activity):
            _warn(
                f"{layer.name} adds a loss when it is called. The update is exact only if that is "
                "a mean over the examples, or depends on the weights alone."
            )


def check_loss(loss: Any, values: Any) -> None:
    if values.shape == ():
        _warn(
            f"The loss {loss.name} reduces the batch by itself. The update is exact only if it is "
            "a plain mean over the examples. For masked labels, use ignore_class."
        )
    elif not all(map(is_known, (type(loss), getattr(loss, "fn", loss)))) or is_a(loss, "Circle"):
        _warn(f"The update is exact only if the loss {loss.name} scores each example by itself.")


def is_known(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").partition(".")[0] in _KNOWN_PACKAGES


def _warn(message: str) -> None:
    warnings.warn(f"tpukit.accumulate: {message}", InexactWarning, stacklevel=1)

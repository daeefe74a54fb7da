"""Finds a batch's labels, and masks the outputs that have none."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
from keras import ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from tpukit.errors import UsageError
from tpukit.keras_fit.patching import replaced
from tpukit.models.heads import Head
from tpukit.models.ops import Tensor
from tpukit.models.spec import IGNORED

OF_SPANS = {"start_logits": "start_positions", "end_logits": "end_positions"}


def find(head: Head, x: Any, y: Any) -> Any:
    """They are `y`, or in it, or among the inputs. A span's get the names of its outputs."""
    given = x if y is None else y
    if not isinstance(given, Mapping):
        return y
    if head.reads == "all":
        return {ours: given.get(ours, given.get(name)) for ours, name in OF_SPANS.items()}
    if "labels" not in given:
        raise UsageError("There are no labels. Give (inputs, labels), or an input 'labels'.")
    return given["labels"]


def for_loss(head: Head, y: Any, outputs: Any) -> tuple[Any, Any]:
    """Leaves out the answers whose place is not known. Other losses have `ignore_class`."""
    if head.reads != "all" or not isinstance(y, Mapping):
        return y, outputs
    y, outputs = dict(y), dict(outputs)
    for name, places in y.items():
        if places is not None and len(places.shape) == 1:
            outputs[name] = masked(outputs[name], ops.not_equal(places, IGNORED))
            y[name] = ops.maximum(places, 0)
    return y, outputs


def for_metrics(head: Head, y: Any, outputs: Any, real: Tensor | None) -> tuple[Any, Any]:
    """Leaves out the padding and the tokens without a label: `ignore_class` reaches no metric."""
    if head.reads != "some" or len(y.shape) != 2:
        return for_loss(head, y, outputs)
    labelled = ops.not_equal(y, IGNORED)
    return y, masked(outputs, labelled if real is None else labelled & ops.cast(real, "bool"))


@contextlib.contextmanager
def maskable(metrics: Any, y: Any, outputs: Any) -> Iterator[None]:
    """Within this, a compiled metric's function that gives one number counts for each label."""

    def spread(function: Callable[..., Tensor], y: Tensor, outputs: Tensor, **options: Any) -> Any:
        values, mask = function(y, outputs, **options), get_keras_mask(outputs)
        is_one = mask is not None and not len(ops.shape(values))
        return ops.broadcast_to(values, ops.shape(mask)) if is_one else values

    if metrics is not None and not metrics.built:
        metrics.build(y, outputs)
    with contextlib.ExitStack() as stack:
        for metric in getattr(metrics, "metrics", ()):
            if isinstance(metric, keras.metrics.MeanMetricWrapper):
                stack.enter_context(replaced(metric, _fn=functools.partial(spread, metric._fn)))
        yield


def masked(x: Tensor, mask: Tensor) -> Tensor:
    x = ops.copy(x)
    set_keras_mask(x, mask)
    return x

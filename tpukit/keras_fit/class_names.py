"""Settles which output of a model stands for which class of its data."""

import weakref
from collections.abc import Sequence
from typing import Any

from tpukit.data.labels import describe
from tpukit.errors import UsageError
from tpukit.keras_fit.calls import is_a

Names = tuple[str, ...]

# For the models that have no place for names, those of the data that each was last fitted to.
_LEARNT: weakref.WeakKeyDictionary[Any, Names] = weakref.WeakKeyDictionary()


def agree(model: Any, classes: Names, given: bool, trains: bool) -> Names:
    """The names of `model`'s outputs. If it has none, they are `classes`, and training sets them.

    Args:
        given: Whether the user or the format listed `classes`, or they are one folder's own.
    """
    model = _classifier_in(model, classes)
    own = _own_names(model)
    if len(own) < 2:  # one logit has no name for either class
        return _for_plain_model(model, classes, given, trains)
    if not _are_ids(own):
        return own
    if len(classes) > len(own) or (len(classes) < len(own) and not _are_ids(classes)):
        raise _uneven(len(own), classes)
    if not (given or _are_ids(classes)) and getattr(model, "has_trained_head", False):
        raise UsageError(
            f"The model was trained on class ids, and the data has names: {describe(classes)}. "
            f"Give their order in training: tpukit.dataset(..., labels={list(classes[:20])})."
        )
    if trains and len(classes) == len(own):
        _name(model, classes)
    return classes


def mismatch(of_model: Sequence[str], of_data: Sequence[str]) -> UsageError:
    return UsageError(
        f"The model's classes are {describe(of_model)}, and the data's are {describe(of_data)}. "
        "Give tpukit.dataset the model's labels, in their order."
    )


def _for_plain_model(model: Any, classes: Names, given: bool, trains: bool) -> Names:
    learnt = _LEARNT.get(model, ())
    if not _are_ids(learnt) and not (given and set(classes) - set(learnt)):
        return learnt
    if trains:
        _LEARNT[model] = classes
    elif not (given or _are_ids(classes)):
        shape = getattr(model, "output_shape", None)
        outputs = shape[-1] if isinstance(shape, tuple) and isinstance(shape[-1], int) else 0
        if max(outputs, 2) > len(classes):
            raise _uneven(max(outputs, 2), classes)
    return classes


def _uneven(outputs: int, classes: Names) -> UsageError:
    return UsageError(
        f"The model has {outputs} classes without names, and the data has {len(classes)}: "
        f"{describe(classes)}. List all of the model's, in id order, as tpukit.dataset's labels."
    )


def _classifier_in(model: Any, classes: Names) -> Any:
    """The one classifier for these classes that `model` wraps, or else `model` itself."""

    def is_for_them(own: Names) -> bool:
        return len(own) == len(classes) if _are_ids(own) else set(classes) <= set(own)

    found = [layer for layer in model._flatten_layers() if is_for_them(_own_names(layer))]
    return found[0] if len(found) == 1 and not _own_names(model) else model


def _own_names(model: Any) -> Names:
    if is_a(model, "PretrainedModel"):
        return model.labels
    if is_a(model, "TFSequenceClassificationLoss"):  # one of transformers' classifiers
        return tuple(name for _, name in sorted(model.config.id2label.items()))
    return ()


def _name(model: Any, classes: Names) -> None:
    if is_a(model, "PretrainedModel"):
        model.labels = classes
    else:
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: index for index, name in enumerate(classes)}


def _are_ids(names: Names) -> bool:
    return all(name.removeprefix("LABEL_") == str(index) for index, name in enumerate(names))

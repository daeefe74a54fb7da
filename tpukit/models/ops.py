"""`keras.ops`, imported on first use, so that a model's shape and cost can be read without it."""

import importlib
from typing import Any, TypeAlias

Tensor: TypeAlias = Any  # of whichever framework runs Keras
Tensors: TypeAlias = dict[str, Tensor]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # asked by whatever inspects modules
        raise AttributeError(name)
    return getattr(importlib.import_module("keras").ops, name)

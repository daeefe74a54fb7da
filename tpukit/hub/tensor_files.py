"""Writes arrays as one safetensors file, to a disk or a bucket, and reads such files."""

import functools
from collections.abc import Callable, Mapping

import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 of some checkpoints)
import numpy as np
import safetensors.numpy

from tpukit import storage
from tpukit.errors import StorageError, UsageError

Tensors = Mapping[str, Callable[[], np.ndarray]]
"""A checkpoint's tensors by name, each read when it is called."""


def save_tensors(
    path: str, tensors: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None
) -> str:
    """Publishes the file atomically, and returns its fingerprint."""
    with storage.writing(path) as temporary:
        try:
            safetensors.numpy.save_file(dict(tensors), temporary, metadata)
        except safetensors.SafetensorError as error:
            raise StorageError(f"Cannot write {path}: {error}") from None
        return storage.fingerprint(temporary)


def open_safetensors(path: str, name: str) -> Tensors:
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise UsageError(f"{name} is damaged or cut off: {error}") from None
    return {key: functools.partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118


def open_pickle(path: str, name: str) -> Tensors:
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises a different type for each kind of damage
        reason = str(error).partition("\n")[0]
        raise UsageError(f"{name} cannot be read as weights: {reason}") from None
    return {key: functools.partial(lambda t: t.float().numpy(), t) for key, t in state.items()}

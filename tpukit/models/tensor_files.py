"""Writes arrays as one safetensors file, to a disk or a bucket."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from tpukit import storage
from tpukit.errors import StorageError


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

"""An update as it travels to the GPU: its XLA program and real batches, but no weights."""

import dataclasses
import functools
import json
import lzma
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

_SCALARS = {"learning_rate": 2e-5, "loss_scale": 1024, "numbers": [0, 0, 1000]}


@dataclasses.dataclass
class Exported:
    """Attributes:
    program: StableHLO. It takes a group of `batches` by sorted name, how many of the group to
        run, and then `facts["state"]`. It returns `facts["report"]`, then the state it changed.
    batches: Packed updates, stacked.
    """

    name: str
    program: str
    batches: dict[str, np.ndarray]
    facts: dict[str, Any]

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        program = np.frombuffer(lzma.compress(self.program.encode(), preset=1), np.uint8)
        parts: dict[str, Any] = {"program": program, "facts": json.dumps(self.facts)}
        np.savez_compressed(folder / f"{self.name}.npz", **parts, **self.batches)

    @classmethod
    def read(cls, path: Path) -> "Exported":
        arrays = dict(np.load(path))
        program = lzma.decompress(arrays.pop("program").tobytes()).decode()
        facts = json.loads(str(arrays.pop("facts")))
        return cls(path.stem, program, arrays, facts)

    def examples(self) -> list[list[np.ndarray]]:
        """The token ids of each example of each update."""
        pairs = zip(self.batches["input_ids"], self.batches["example_ids"], strict=True)
        return [[ids[owners == n] for n in range(1, owners.max() + 1)] for ids, owners in pairs]


def paths(folder: Path, jobs: Sequence[str]) -> list[Path]:
    return [folder / f"{name}.npz" for name in jobs] or sorted(folder.glob("*.npz"))


def starting_value(name: str, shape: list[int], dtype: str) -> np.ndarray:
    """The same on every machine, so that a first update can be compared between them."""
    if name.endswith("gamma"):
        return np.ones(shape, dtype)
    if len(shape) < 2 or name.startswith(("mean/", "square/")):
        return np.full(shape, _SCALARS.get(name, 0), dtype)
    return np.resize(_random_weights()[zlib.crc32(name.encode()) % 2**20 :], shape)


@functools.cache
def _random_weights() -> np.ndarray:
    return 0.02 * np.random.default_rng(0).standard_normal(2**23, np.float32)

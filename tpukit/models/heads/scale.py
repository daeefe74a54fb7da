"""The units of a regression head, which lets it fit targets of any size."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

CONFIG_KEY = "target_scale"
_REACH = 10  # how many times wider, or narrower, than its unit a head's targets may spread


@dataclasses.dataclass(frozen=True)
class TargetScale:
    """The head answers `offset + unit * x`, so that its last layer's x stays near 0.

    A checkpoint holds that layer with the scale folded in, so other programs need not know of it.
    """

    offset: float = 0.0
    unit: float = 1.0

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> "TargetScale":
        is_regression = config.get("problem_type") == "regression"
        return cls(**config.get(CONFIG_KEY, {})) if is_regression else cls()

    @classmethod
    def of_targets(cls, targets: np.ndarray) -> "TargetScale":
        mean = float(targets.mean(dtype=np.float64))
        return cls(mean, float(targets.std(dtype=np.float64)) or abs(mean) or 1.0)

    def as_config(self) -> dict[str, Any]:
        return {"problem_type": "regression", CONFIG_KEY: dataclasses.asdict(self)}

    def reaches(self, other: "TargetScale") -> bool:
        """Whether a head in these units can soon learn targets that have the scale `other`."""
        near = abs(other.offset - self.offset) <= _REACH / 2 * self.unit
        return near and self.unit / _REACH <= other.unit <= self.unit * _REACH

    def fold(self, weight: np.ndarray, is_bias: bool) -> np.ndarray:
        return (weight.astype(np.float64) * self.unit + is_bias * self.offset).astype(np.float32)

    def unfold(self, weight: np.ndarray, is_bias: bool) -> np.ndarray:
        return ((weight.astype(np.float64) - is_bias * self.offset) / self.unit).astype(np.float32)

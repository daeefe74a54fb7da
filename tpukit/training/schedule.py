"""The learning rate as a share of its peak, as Hugging Face's Trainer computes it."""

import math

from tpukit.config import Maths
from tpukit.models import ops
from tpukit.models.ops import Tensor


def warmup_steps(maths: Maths, total_steps: int) -> int:
    return maths.warmup_steps or math.ceil(maths.warmup_ratio * total_steps)


def factor(kind: str, done: Tensor, warmup: Tensor, total: Tensor) -> Tensor:
    """For the update that follows `done` others."""
    done = ops.cast(done, "float32")
    left = (total - done) / ops.maximum(total - warmup, 1.0)
    if kind == "cosine":
        left = ops.square(ops.sin(math.pi / 2 * left))
    decayed = 1.0 if kind == "constant" else left
    return ops.where(done < warmup, done / ops.maximum(warmup, 1.0), decayed)

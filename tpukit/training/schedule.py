"""The learning rate as a share of its peak, as Hugging Face's Trainer computes it."""

import dataclasses
import math

import tensorflow as tf

from tpukit.config import Maths


@dataclasses.dataclass(frozen=True)
class Schedule:
    kind: str
    warmup_steps: int
    total_steps: int

    @classmethod
    def of(cls, maths: Maths, total_steps: int) -> "Schedule":
        warmup = maths.warmup_steps or math.ceil(maths.warmup_ratio * total_steps)
        return cls(maths.lr_scheduler_type, warmup, total_steps)

    def __call__(self, done: tf.Tensor) -> tf.Tensor:
        """The factor for the update that follows `done` others."""
        done = tf.cast(done, tf.float32)
        left = (self.total_steps - done) / max(1, self.total_steps - self.warmup_steps)
        if self.kind == "cosine":
            left = tf.square(tf.sin(math.pi / 2 * left))
        decayed = 1.0 if self.kind == "constant" else left
        return tf.where(done < self.warmup_steps, done / max(1, self.warmup_steps), decayed)

"""The optimizer's kernels as single ops, which need no temporary where XLA does not run."""

from typing import Any

import tensorflow as tf


def squares(x: tf.Tensor) -> tf.Tensor:
    return 2 * tf.nn.l2_loss(x)


def adamw(weight: Any, mean: Any, square: Any, gradient: tf.Tensor, step: Any, decay: Any) -> None:
    handle = weight.value.handle
    if decay is not None:
        tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=decay, delta=weight.value)
    tf.raw_ops.ResourceApplyAdam(
        var=handle,
        m=mean.value.handle,
        v=square.value.handle,
        grad=tf.math.multiply_no_nan(gradient, step.factor),
        lr=step.rate,
        beta1=step.beta1,
        beta2=step.beta2,
        beta1_power=step.beta1_power,
        beta2_power=step.beta2_power,
        epsilon=step.epsilon,
    )

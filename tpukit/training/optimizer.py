"""AdamW as PyTorch computes it (Loshchilov and Hutter 2019), with clipping and loss scaling."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from tpukit.config import Maths
from tpukit.models.compiler import Function
from tpukit.models.ops import Tensor, Tensors
from tpukit.training import schedule

# The scale multiplies a summed loss, so it is smaller than the one that is usual for a mean.
_INITIAL_LOSS_SCALE = 2.0**10
_GROWTH_INTERVAL = 1000


class Step(NamedTuple):
    """The scalars of one update. To skip it they are set to change nothing, with no branch."""

    factor: Tensor  # from the sums to the clipped gradient of the mean loss
    rate: Tensor
    beta1: Tensor
    beta2: Tensor
    beta1_power: Tensor
    beta2_power: Tensor
    epsilon: Tensor  # as it is before the bias correction; PyTorch adds its own after


def adamw(weight: Any, mean: Any, square: Any, gradient: Tensor, step: Step, decay: Any) -> None:
    gradient = ops.where(step.factor == 0, 0.0, gradient * step.factor)
    mean.assign(mean + (gradient - mean) * (1 - step.beta1))
    square.assign(square + (gradient * gradient - square) * (1 - step.beta2))
    size = step.rate * ops.sqrt(1 - step.beta2_power) / (1 - step.beta1_power)
    decayed = weight if decay is None else weight - decay * weight
    weight.assign(decayed - size * mean.value / (ops.sqrt(square) + step.epsilon))


def squares(x: Tensor) -> Tensor:
    return ops.sum(x * x)


class AdamW:
    """Applies gradients that are already summed over the replicas. Make it in the engine's scope.

    What a sweep would vary is held in variables, so that its runs share one compiled program.
    """

    def __init__(
        self,
        weights: Mapping[str, keras.Variable],
        maths: Maths,
        total_steps: int,
        scale_loss: bool = False,
    ) -> None:
        self.weights, self.maths, self.scales_loss = weights, maths, scale_loss
        self._peak_rate = _variable(maths.learning_rate)
        self.iterations = _variable(0, "int")  # skipped updates count too
        self._applied = _variable(0, "int")
        self._streak = _variable(0, "int")  # updates since the scale changed
        self._scale = _variable(_INITIAL_LOSS_SCALE)
        self._means = {name: _zeros(weight) for name, weight in weights.items()}
        self._squares = {name: _zeros(weight) for name, weight in weights.items()}
        self.seed = _variable(maths.seed, "int")
        warmup = schedule.warmup_steps(maths, total_steps)
        self._numbers = _variable([maths.weight_decay, warmup, total_steps])

    @property
    def learning_rate(self) -> keras.Variable:
        """The peak rate, which the schedule multiplies. Keras callbacks may read and set it."""
        return self._peak_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._peak_rate.assign(value)

    @property
    def loss_scale(self) -> Tensor:
        return ops.convert_to_tensor(self._scale if self.scales_loss else 1.0, "float32")

    def state(self) -> dict[str, keras.Variable]:
        return {
            "learning_rate": self._peak_rate,
            "iterations": self.iterations,
            "applied": self._applied,
            "loss_scale": self._scale,
            "loss_scale_streak": self._streak,
            **self.moments(),
        }

    def moments(self) -> dict[str, keras.Variable]:
        return {
            **{f"mean/{name}": mean for name, mean in self._means.items()},
            **{f"square/{name}": square for name, square in self._squares.items()},
        }

    def settings(self) -> dict[str, keras.Variable]:
        """The variables that follow from the flags, and so are not saved."""
        return {"seed": self.seed, "numbers": self._numbers}

    def reset(self) -> None:
        for variable in self.state().values():
            variable.assign(np.zeros(variable.shape, variable.dtype))
        self._peak_rate.assign(self.maths.learning_rate)
        self._scale.assign(_INITIAL_LOSS_SCALE)

    def apply(
        self,
        sums: Sequence[Tensor],
        loss: Tensor,
        weight: Tensor,
        adamw: Function = adamw,
        squares: Function = squares,
    ) -> Tensors:
        """One update from the gradient of the summed, scaled loss; none if that is not finite."""
        maths, scale = self.maths, self.loss_scale
        weight_decay, warmup, total = ops.unstack(ops.convert_to_tensor(self._numbers))
        factor = ops.divide_no_nan(1.0, weight * scale)
        norm = _norm(sums, squares) * factor
        if maths.max_grad_norm:
            factor *= ops.minimum(maths.max_grad_norm / (norm + 1e-6), 1.0)
        rate = self._peak_rate * schedule.factor(
            maths.lr_scheduler_type, self.iterations, warmup, total
        )

        finite = ops.isfinite(norm + loss)
        time = ops.cast(self._applied + 1, "float32")
        beta2_power = maths.adam_beta2**time
        step = Step(
            factor=ops.where(finite, factor, 0.0),
            rate=ops.where(finite, rate, 0.0),
            beta1=ops.where(finite, maths.adam_beta1, 1.0),
            beta2=ops.where(finite, maths.adam_beta2, 1.0),
            beta1_power=maths.adam_beta1**time,
            beta2_power=beta2_power,
            epsilon=maths.adam_epsilon * ops.sqrt(1 - beta2_power),
        )
        decay = step.rate * weight_decay if maths.weight_decay else None
        for (name, variable), gradient in zip(self.weights.items(), sums, strict=True):
            own = decay if len(variable.shape) > 1 else None  # not biases and LayerNorm
            adamw(variable, self._means[name], self._squares[name], gradient, step, own)
        done = ops.cast(finite, ops.dtype(self._applied.value))
        self._applied.assign_add(done)
        self.iterations.assign_add(1)

        diverged = ~finite
        if self.scales_loss:
            # An overflow is routine, until even an unscaled gradient has one.
            diverged &= (scale <= 1) | ~ops.isfinite(loss)
            streak = done * (self._streak + 1)
            grown = ops.where(streak == _GROWTH_INTERVAL, scale * 2, scale)
            self._scale.assign(ops.where(finite, grown, ops.maximum(scale / 2, 1.0)))
            self._streak.assign(streak % _GROWTH_INTERVAL)
        return {
            "learning_rate": rate,
            "grad_norm": norm,
            "skipped": ops.cast(~finite, "float32"),
            "diverged": ops.cast(diverged, "float32"),
        }


def _norm(tensors: Sequence[Tensor], squares: Function) -> Tensor:
    """The many small vectors are joined first, as each sum costs a GPU a kernel."""
    parts = [x for x in tensors if len(x.shape) != 1]
    if vectors := [x for x in tensors if len(x.shape) == 1]:
        parts.append(ops.concatenate(vectors))
    return ops.sqrt(ops.sum(ops.stack(list(map(squares, parts)))))


def _variable(value: Any, dtype: str = "float32") -> keras.Variable:
    """The dtype "int" is the widest that the backend keeps on its device."""
    array = np.array(value, "int32" if dtype == "int" else dtype)
    return _make(array.shape, dtype, keras.initializers.Constant(array))


def _zeros(like: keras.Variable) -> keras.Variable:
    return _make(like.shape, "float32", keras.initializers.Zeros())


def _make(shape: Sequence[int], dtype: str, initializer: Any) -> keras.Variable:
    options = {"trainable": False, "autocast": False, "aggregation": "none"}
    return keras.Variable(initializer, shape, dtype, **options)

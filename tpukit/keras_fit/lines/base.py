"""What each Keras, and each backend, does in its own way."""

import abc
import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from tpukit.devices.table import Accelerator
from tpukit.keras_fit.losses import Share
from tpukit.keras_fit.patching import replaced
from tpukit.models.architecture import Architecture
from tpukit.models.ops import Tensor

Scored = tuple[Tensor, Callable[[], Any]]
"""A micro-batch's loss, as one replica's part of a sum, and a call that updates the metrics."""

Fit = Mapping[str, Any]
"""The local variables of a running `fit`."""


class Line(abc.ABC):
    step_module: ClassVar[str]  # which defines the usual train_step
    container_name: ClassVar[str]

    def __init__(self, model: Any) -> None:
        self.model = model

    # The devices, as an `Engine` tells of them.

    @property
    @abc.abstractmethod
    def accelerator(self) -> Accelerator: ...

    @property
    @abc.abstractmethod
    def is_chief(self) -> bool:
        """Whether this is the one process that writes."""

    @abc.abstractmethod
    def peak_bytes(self) -> int | None: ...

    # A step, which is written as if it could assign to variables.

    @abc.abstractmethod
    def as_train_step(self, step: Callable[[Any], Any]) -> Callable[..., Any]:
        """`step`, which takes a batch and returns logs, in the form that `fit` calls."""

    @property
    def replicas(self) -> int:
        """How many run the step, each on its own part of the batch."""
        return 1

    def across(self, x: Tensor) -> Tensor:
        """The sum over those replicas."""
        return x

    def shards(self, examples: int) -> int:
        """Among how many devices one replica's batch of this size is divided."""
        return 1

    @abc.abstractmethod
    def micro_batch(self, x: Tensor, index: Any, size: Any) -> Tensor:
        """One of the parts of `x` that have `size` examples, as many from each shard."""

    @abc.abstractmethod
    def rehearse(self, function: Callable[[], None]) -> None:
        """Calls it for what it builds and finds out in Python, and lets it change no variable."""

    @abc.abstractmethod
    def total(self, function: Callable[[Any], Tensor], passes: Any, zeros: Tensor) -> Tensor:
        """The sum of `function(index)` over the passes."""

    @abc.abstractmethod
    def gradient_sums(
        self, one_pass: Callable[[Any], Scored], passes: Any
    ) -> tuple[list[Tensor], list[Any]]:
        """The gradients, and the weights that they are for. One pass is in memory at a time."""

    @abc.abstractmethod
    def forward(self, batch: Any, share: Share, training: bool) -> Scored: ...

    @abc.abstractmethod
    def scale(self, loss: Tensor) -> Tensor:
        """Applies the optimizer's loss scale, if it has one."""

    @abc.abstractmethod
    def apply(self, gradients: Sequence[Tensor], variables: Sequence[Any]) -> None:
        """Sums the replicas' gradients, unscales and clips the sum, and makes one update."""

    def update_metrics(self, *arguments: Any) -> None:
        """Takes the arguments of `compute_metrics`."""
        with replaced(self.model, get_metrics_result=dict):  # a result would wait for all replicas
            self.model.compute_metrics(*arguments)

    @property
    def container(self) -> Any:
        """The compiled losses, with their running means. Each `compile` makes a new one."""
        return getattr(self.model, self.container_name)

    @contextlib.contextmanager
    def sharing(self, share: Share) -> Iterator[None]:
        """Within this, the compiled losses are those of `share`, and counting logs nothing."""

        def log(update: Callable, value: Tensor, sample_weight: Any = None) -> None:
            if share.totals is not None:  # given no weight, Keras counts each batch once
                update(value, share.fraction if sample_weight is None else share.examples)

        with contextlib.ExitStack() as stack:
            if self.container is not None:
                stack.enter_context(replaced(self.container, **self._stand_ins(share)))
                for mean in self.container.metrics:
                    logged = functools.partial(log, mean.update_state)
                    stack.enter_context(replaced(mean, update_state=logged))
            yield

    @abc.abstractmethod
    def _stand_ins(self, share: Share) -> dict[str, Any]:
        """The container's attribute that lists its losses, with a `SharedLoss` for each."""

    def averages_activity(self) -> bool:
        """Whether an activity regulariser is divided by the batch's size. Ask outside a step."""
        return True

    @abc.abstractmethod
    def recomputing(self, layer: Any) -> Callable[..., Any]:
        """A `call` for `layer` that stores only its inputs for the backward pass."""

    # For the callbacks.

    @abc.abstractmethod
    def optimizer_variables(self) -> list[Any]:
        """All of the optimizer's state, which is made now if it has not been."""

    @abc.abstractmethod
    def start_at_epoch(
        self, fit: Fit, epoch: int, replay: bool
    ) -> contextlib.AbstractContextManager[Any]:
        """Within this, `fit` starts at `epoch`. With `replay`, it has read the earlier ones."""

    @abc.abstractmethod
    def idle_function(self, fit: Fit, replay: bool) -> Callable[..., Any]:
        """A `train_function` that does nothing, but with `replay` reads what the real one would."""

    @abc.abstractmethod
    def tally(self, count: Callable[[Any], Tensor | int]) -> Callable[[], int]:
        """Has `fit` add up `count(batch)` from now on, and returns a call that gives the sum."""

    @property
    def counts_examples(self) -> bool:
        """Whether the mean loss weighs each batch by its examples."""
        return True

    @property
    def architecture(self) -> Architecture | None:
        """The model's shape, if it is an encoder whose cost is known."""
        own = getattr(self.model, "architecture", None)
        return own if isinstance(own, Architecture) else None


def read(batches: Iterator[Any], number: int) -> None:
    """Takes up to `number`, and raises StopIteration if there is none, as a step does."""
    next(batches)
    collections.deque(itertools.islice(batches, number - 1), maxlen=0)

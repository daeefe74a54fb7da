"""What an engine must say. The model, its loss and the optimizer are written over this."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tpukit.console import count
from tpukit.devices.table import Accelerator
from tpukit.errors import TpukitError
from tpukit.models.compiler import Compiler, Function
from tpukit.models.ops import Tensor, Tensors
from tpukit.models.spec import ModelSpec
from tpukit.planner.layout import Layout

Sums = tuple[list[Tensor], Tensors]
"""A gradient for each trained weight, and some totals, such as those of `reports`."""

Passes = tuple[Callable[[Tensor], Sums], Tensor | int]
"""A pass as a function of its index, and how many to make."""

Copies = Mapping[int, Tensor]

Backward = Callable[[Tensor], list[Tensor]]
"""Given the gradient of a pass's result, returns that of each trained weight."""

_GROUP, _GROUP_BYTES = 16, 2**26  # the most updates that go to a device together


class Variables(NamedTuple):
    """Those of an update."""

    changed: Sequence[Any]
    fixed: Sequence[Any]  # which it only reads
    sharded: Sequence[Any]  # of `changed`: a replica keeps only a part, if the layout says so


@dataclasses.dataclass(frozen=True)
class Engine(abc.ABC):
    """A framework, connected to some devices."""

    name: ClassVar[str]
    any_shape: ClassVar[bool] = False  # whether one program takes all passes of a trimmed layout

    accelerator: Accelerator
    _: dataclasses.KW_ONLY
    is_chief: bool = True  # the one process that writes
    is_pod: bool = False  # input is read by remote workers, and not by this process

    def describe(self) -> str:
        found = self.accelerator
        name = "CPU" if found.kind == "cpu" else f"{found.kind.upper()} {found.name}"
        hosts = f" on {found.hosts} hosts" if found.hosts > 1 else ""
        return f"{name}, {count(found.replicas, 'replica')}{hosts}, with {self.name}"

    @property
    def _one_accelerator(self) -> Accelerator:
        return dataclasses.replace(self.accelerator, replicas=1, hosts=1)

    @abc.abstractmethod
    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Variables are made within this."""

    def loading(self) -> contextlib.AbstractContextManager[Any]:
        """Variables are given their first values within this."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def feed(self, build: Callable[[], Any]) -> Iterable[Any]:
        """Input for programs, from a tf.data.Dataset whose arrays start with the replica."""

    @abc.abstractmethod
    def builder(self, spec: ModelSpec, layout: Layout) -> "Builder": ...

    @abc.abstractmethod
    def first_device(self) -> "Engine":
        """An engine of this process's first device alone."""

    def keeping_programs(self, folder: str) -> contextlib.AbstractContextManager[Any]:
        """What it compiles within this is kept in `folder`, if it can be, for the next process."""
        return contextlib.nullcontext()

    def to_host(self, variable: Any) -> np.ndarray | None:
        """A copy of the whole variable, for the chief. All processes must call this together."""
        return variable.numpy() if self.is_chief else None

    @abc.abstractmethod
    def from_each_process(self, value: int) -> list[int]:
        """What every process passed. All of them must call this at the same point."""

    @contextlib.contextmanager
    def failing_together(self, elsewhere: TpukitError) -> Iterator[None]:
        """If the block fails in one process, the others raise `elsewhere`, and do not wait."""
        try:
            yield
        except TpukitError:
            self.from_each_process(1)
            raise
        if any(self.from_each_process(0)):
            raise elsewhere

    @abc.abstractmethod
    def replica_sums(self) -> set[float]:
        """What the replicas get if replica n multiplies matrices to n + 1, and all add those up."""

    @abc.abstractmethod
    def peak_bytes(self) -> int | None:
        """The most memory that any local device has used, where they say."""


class Builder(abc.ABC):
    """Makes the programs for one model in one layout, and supplies the pieces within them."""

    compiler: Compiler
    optimizer_kernels: ClassVar[Mapping[str, Any]] = {}  # faster forms of its own, by name

    @abc.abstractmethod
    def updates(
        self, update: Callable[[Any], Tensors], variables: Variables
    ) -> Callable[[Iterator[Any], int], dict[str, float]]:
        """A function that makes a number of updates, and sums up their reports.

        `update` takes one element of the feed. It may stop short after one that diverged.
        """

    @abc.abstractmethod
    def on_replicas(
        self, function: Callable[[Tensors], Tensors], variables: Sequence[Any]
    ) -> Callable[[Any], dict[str, np.ndarray]]:
        """`function` for each replica's part of an element, with the results joined."""

    # Within `update`.

    @abc.abstractmethod
    def summed(
        self, function: Callable[[Tensors, Tensor], Sums], packed: Any, weights: Sequence[Any]
    ) -> Sums:
        """The sum over all replicas of `function(own rows, replica)`, which calls `accumulate`."""

    def compiled(self, function: Function) -> Function:
        """For the work between two sums over the replicas, where those end a program."""
        return function

    # Within `summed`.

    @abc.abstractmethod
    def accumulate(self, stages: Sequence[Passes], weights: Sequence[Any], zeros: Tensors) -> Sums:
        """Adds up the passes in float32, with only one of them in memory at a time.

        `zeros` are the totals of no pass.
        """

    @abc.abstractmethod
    def pullback(
        self,
        function: Callable[[Copies], tuple[Tensor, Tensors]],
        weights: Sequence[Any],
        copies: Copies,
    ) -> tuple[Tensor, Tensors, Backward]:
        """The two results of `function`, and the backward pass from the first, to be run once.

        A weight that has a copy gets the gradient of that.
        """

    @abc.abstractmethod
    def gradient(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        """`function(x)`, which is a number, and its gradient."""

    @abc.abstractmethod
    def repeat(self, advance: Callable[[Tensor, Any], Any], times: Tensor | int, state: Any) -> Any:
        """`state = advance(index, state)`, for one index at a time."""

    @abc.abstractmethod
    def across(self, x: Tensor) -> Tensor:
        """The sum over all replicas. Never call it within a loop, or within `compiled`."""

    def in_use(self, rows: Tensors, number: Tensor) -> Tensors:
        """`rows`, of which only the first `number` need be computed."""
        return rows


def group_size(update_bytes: int) -> int:
    """How many updates make one program, as it takes milliseconds to start one on a GPU."""
    return min(max(_GROUP_BYTES // update_bytes, 1), _GROUP)

"""One device of an engine, for a model that answers as it is asked."""

import abc
import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from tpukit.engines.base import Engine
from tpukit.models.compiler import Compiler
from tpukit.models.ops import Tensor, Tensors

Program = Callable[[dict[str, np.ndarray]], np.ndarray]


class Single(abc.ABC):
    any_shape: ClassVar[bool]  # whether one program takes every shape, or each is compiled
    compiler: Compiler

    @abc.abstractmethod
    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Variables are made, and given their values, within this."""

    @abc.abstractmethod
    def program(
        self,
        function: Callable[[Tensors, Sequence[Tensor]], Tensor],
        names: Sequence[str],
        variables: Sequence[Any],
        constants: Sequence[Tensor],
    ) -> Program:
        """`function(inputs, constants)`, of int32 matrices with these `names`. It is thread-safe.

        The function may read `variables`.
        """


def first_device(engine: Engine) -> Single:
    return importlib.import_module(f"tpukit.engines.{engine.name.lower()}.single").Single(engine)

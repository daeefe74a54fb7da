"""Reads the XLA program that a function lowers to, before any device's compiler has touched it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str  # as XLA spells it, such as BF16
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    result: Array
    operands: list[Array]
    flops: int  # of a matmul; 0 for anything else
    in_loop: bool


def instructions(function: Any, *arguments: Any) -> list[Instruction]:
    """Those of a `jit_compile` function, with each call spelled out and a loop's body once."""
    from tensorflow.compiler.xla import xla_data_pb2
    from tensorflow.compiler.xla.service import hlo_pb2

    lowered = function.experimental_get_compiler_ir(*arguments)(stage="hlo_serialized")
    module = hlo_pb2.HloModuleProto.FromString(lowered)
    computations = {computation.id: computation for computation in module.computations}

    def array(shape: Any) -> Array:
        """The largest part stands for a tuple."""
        if shape.tuple_shapes:
            return max(map(array, shape.tuple_shapes), key=lambda part: part.size)
        return Array(xla_data_pb2.PrimitiveType.Name(shape.element_type), tuple(shape.dimensions))

    def walk(number: int, in_loop: bool) -> Iterator[Instruction]:
        own = computations[number].instructions
        results = {each.id: array(each.shape) for each in own}
        for each in own:
            result, operands = results[each.id], [results[id_] for id_ in each.operand_ids]
            summed = each.dot_dimension_numbers.lhs_contracting_dimensions
            terms = math.prod(operands[0].shape[axis] for axis in summed)
            flops = 2 * result.size * terms if each.opcode == "dot" else 0
            yield Instruction(each.opcode, result, operands, flops, in_loop)
            for called in each.called_computation_ids:
                yield from walk(called, in_loop or each.opcode == "while")

    return list(walk(module.entry_computation_id, False))


def flops(program: list[Instruction], passes: float = 1) -> float:
    """The matmul FLOPs of a program whose loop runs `passes` times."""
    return sum(each.flops * (passes if each.in_loop else 1) for each in program)

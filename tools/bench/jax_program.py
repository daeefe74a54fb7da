"""An update's JAX program, with the shapes of its arguments and none of their values."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpukit.engines.jax.builder import REPLICAS


def update_program(step: Any, packed: Mapping[str, Any], group: int = 1) -> tuple[Any, tuple]:
    """`packed` is one replica's part of an update."""
    builder, variables, mesh = step.builder, step.variables, step.engine.mesh
    program = builder.program(step.update, variables)
    state, constants = (
        [jax.ShapeDtypeStruct(x.shape, x.value.dtype, sharding=builder.sharding(x)) for x in each]
        for each in (variables.changed, variables.fixed)
    )
    dealt = NamedSharding(mesh, PartitionSpec(None, REPLICAS))
    stacked = {
        name: jax.ShapeDtypeStruct((group, mesh.size, *x.shape), x.dtype, sharding=dealt)
        for name, x in packed.items()
    }
    return program, (state, constants, stacked, jax.ShapeDtypeStruct((), np.int32))


def update_bytes(step: Any, packed: Mapping[str, Any], group: int = 1) -> int:
    """All that XLA sets aside on one replica: the state, the input and what is temporary."""
    program, arguments = update_program(step, packed, group)
    sizes = program.lower(*arguments).compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes

"""All that only one framework can say: devices, compiling, gradients and collectives."""

import importlib
from typing import TYPE_CHECKING

from tpukit.config import Mechanics
from tpukit.devices import backends, startup

if TYPE_CHECKING:
    from tpukit.engines.base import Engine


def connect(mechanics: Mechanics) -> "Engine":
    """Connects to the device that was asked for, or fails: never a quiet run on something else."""
    backend = backends.settle(mechanics)
    startup.load_tensorflow(mechanics.tpu)
    module = importlib.import_module(f"tpukit.engines.{backend}.connect")
    return module.connect(mechanics.device, mechanics.tpu)

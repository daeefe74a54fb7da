"""Loads TensorFlow and connects, which a job leaves until its quick checks have passed."""

from typing import TYPE_CHECKING

from tpukit.config import Mechanics
from tpukit.console import say
from tpukit.devices import startup

if TYPE_CHECKING:
    from tpukit.devices.runtime import Runtime


def connect(mechanics: Mechanics) -> "Runtime":
    startup.load_tensorflow(mechanics.tpu)
    from tpukit.devices import runtime

    connected = runtime.connect(mechanics.device, mechanics.tpu)
    say(f"Device     {connected.describe()}")
    return connected

"""Logs the peaks of memory on the host and on the devices."""

import resource
import sys

from tpukit.callbacks.base import Callback, Logs
from tpukit.devices.table import GIB


class Memory(Callback):
    """Adds `host_peak_gib` to each epoch's logs, and `device_peak_gib` where a device reports it.

    Both are peaks since the process began. The second is that of the fullest local device.
    """

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is None:
            return
        unit = 1 if sys.platform == "darwin" else 1024
        logs["host_peak_gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB
        if peak := self.devices.peak_bytes():
            logs["device_peak_gib"] = peak / GIB

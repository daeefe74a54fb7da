"""Turns SIGTERM and Ctrl-C into a request that the loop answers at a safe point."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class StopRequest:
    signal_number = 0  # until one arrives

    @contextlib.contextmanager
    def listening(self, heeded: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """A second Ctrl-C interrupts at once. Python delivers signals to the main thread only.

        A signal that comes when no loop is there to heed it has its usual effect.
        """

        def note(number: int, frame: FrameType | None) -> None:
            if not heeded():
                signal.signal(number, previous[signal.Signals(number)] or signal.SIG_DFL)
                return signal.raise_signal(number)
            if self.signal_number and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal_number = number

        in_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if in_main else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

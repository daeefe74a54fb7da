"""Makes one log of those of several workers."""

from collections import Counter, defaultdict


class Logs:
    """Workers say much the same, so a line is shown for only the first that says it."""

    def __init__(self, workers: int) -> None:
        self.offsets = [0] * workers  # how much of each log has been taken
        self._said: defaultdict[bytes, Counter[int]] = defaultdict(Counter)

    def take(self, worker: int, new: bytes) -> bytes:
        """What to show of a log from its offset on. An unfinished line is left for next time."""
        whole = new[: new.rfind(b"\n") + 1]
        self.offsets[worker] += len(whole)
        if len(self.offsets) == 1:
            return whole
        shown = []
        for line in whole.split(b"\n")[:-1]:
            times = self._said[line]
            if times[worker] == max(times.values(), default=0):
                shown.append(b"[%d] %s\n" % (worker, line))
            times[worker] += 1
        return b"".join(shown)

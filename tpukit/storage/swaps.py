"""Replaces a set of files in a folder, so that the old set or the new one can always be had whole.

The new set is written to a hidden folder, and then a plan, which commits the swap. Carrying out the
plan can be repeated from any point, so after a kill, whoever comes next completes it.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tpukit.console import say
from tpukit.errors import BusyError, TpukitError, UsageError
from tpukit.storage import files
from tpukit.storage.locks import sole_writer
from tpukit.storage.paths import STAGED, join

FORMAT_VERSION = 1
_PLAN = ".plan.json"
_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 120  # for a live run to finish its own swap


@contextmanager
def replacing(folder: str, vital: Sequence[str], outdated: Iterable[str] = ()) -> Iterator[str]:
    """Yields a folder to write files to, and moves them all to `folder` if the block succeeds.

    Args:
        vital: The files without which nothing reads the set. They are removed first, in this
            order, and placed last, in the reverse, so that no program loads a mixture.
        outdated: Other files that go, even if the new set has none of that name.
    """
    staged = join(folder, STAGED)
    with sole_writer(folder, brief=True):
        _complete(folder)
        _discard(staged)
        try:
            yield staged
            new = files.list_folder(staged)
            gone = sorted({*vital, *outdated}.difference(new))
            plan = {"format": FORMAT_VERSION, "vital": list(vital), "gone": gone}
            files.write_bytes(join(staged, _PLAN), json.dumps(plan).encode())
        except BaseException as failure:
            with suppress(TpukitError):
                _discard(staged)
            if isinstance(failure, TpukitError):
                failure.args = (str(failure).replace(f"{STAGED}/", ""),)
            raise
        _complete(folder)


def settle(folder: str) -> None:
    """Completes a swap that was cut short, or waits for one under way. Call it before reading."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while files.exists(join(folder, STAGED, _PLAN)):
        try:
            with sole_writer(folder, brief=True):
                if _complete(folder):
                    say(f"Completed  a save to {folder} that had been cut short")
        except BusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)


def _complete(folder: str) -> bool:
    staged = join(folder, STAGED)
    if not files.exists(join(staged, _PLAN)):
        return False
    vital, gone = _read_plan(staged)

    def remove(name: str) -> None:
        files.remove(join(folder, name))

    def place(name: str) -> None:
        paths = [name]
        if files.is_folder(join(staged, name)):  # a bucket can move only files
            paths = [join(name, each) for each in files.details(join(staged, name))]
        for path in paths:
            files.move(join(staged, path), join(folder, path))

    try:
        waiting = set(files.list_folder(staged)) - {_PLAN}
        old = set(files.list_folder(folder)) & (gone | waiting)
        for name in filter(old.__contains__, vital):
            remove(name)
        _at_once(remove, (old & gone).difference(vital))
        _at_once(place, waiting.difference(vital))
        for name in filter(waiting.__contains__, reversed(vital)):
            place(name)
        _discard(staged)
    except TpukitError as error:
        error.args = (
            f"{error}\nThe new files of {folder} are safe, but not all in place. The next tpukit "
            "command that uses the folder, and can write to it, puts them there.",
        )
        raise
    return True


def _read_plan(staged: str) -> tuple[list[str], set[str]]:
    """A folder may come from anyone, so its plan is only ever matched against its own listing."""
    path = join(staged, _PLAN)
    content = files.read_bytes(path)
    with suppress(ValueError, KeyError, TypeError):
        plan = json.loads(content)
        if plan["format"] <= FORMAT_VERSION and not os.path.islink(os.path.expanduser(staged)):
            return list(map(str, plan["vital"])), set(plan["gone"])
    raise UsageError(f"{path} is damaged, or from a newer tpukit. Upgrade, or remove {staged}.")


def _discard(staged: str) -> None:
    files.remove(join(staged, _PLAN))  # first, or it would commit half of a set
    files.remove(staged)


def _at_once(action: Callable[[str], None], names: set[str]) -> None:
    """A bucket takes a round trip for each file, and there may be thousands."""
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(action, sorted(names)))

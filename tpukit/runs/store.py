"""A folder of checkpoints, written in the background so that none is ever half there.

step-000000100/state.safetensors   arrays by name
step-000000100/commit.json         written last: the format, a checksum, and the caller's notes
"""

import contextlib
import dataclasses
import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import safetensors

from tpukit import storage
from tpukit.console import say
from tpukit.errors import BusyError, StorageError, TpukitError, UsageError
from tpukit.hub.tensor_files import save_tensors

FORMAT_VERSION = 1
RETRY_SECONDS = (2, 15, 60, 180)  # waits between attempts to write one checkpoint
_STATE, _COMMIT = "state.safetensors", "commit.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: str
    step: int
    notes: dict[str, Any]

    def restore(self, variables: Mapping[str, Any]) -> None:
        """Assigns to each variable the array of its name, one at a time."""
        with tempfile.TemporaryDirectory() as scratch:
            path = storage.local_copy(storage.join(self.folder, _STATE), scratch)
            arrays = safetensors.safe_open(path, framework="numpy")
            if missing := variables.keys() - set(arrays.keys()):
                raise UsageError(
                    f"{self.folder} lacks {min(missing)}: it was saved from another model."
                )
            for name, variable in variables.items():
                variable.assign(arrays.get_tensor(name))


class CheckpointStore:
    """Attributes:
    hurried: Once it is true, as after SIGTERM, a write that fails is not waited for.
    generation: Tells a run's checkpoints from those of a run that it overwrites, which stay until
        it has one of its own. With None, all are its own.
    """

    def __init__(self, folder: str, limit: int, generation: int | None = None) -> None:
        self.folder, self.limit, self.generation = folder, limit, generation
        self.hurried: Callable[[], bool] = lambda: False
        self._writer = ThreadPoolExecutor(1, "tpukit-checkpoint")
        self._writing: Future | None = None

    def save(
        self, step: int, variables: Mapping[str, Any], notes: Mapping[str, Any], keep: int | None
    ) -> None:
        """Copies any variables to host memory and returns. Pruning spares the step `keep`."""
        self.wait()  # so that host memory holds one copy at most
        arrays = {
            name: x if isinstance(x, np.ndarray) else np.asarray(x.numpy())
            for name, x in variables.items()
        }
        commit = {"format": FORMAT_VERSION, "step": step, "keep": keep, "notes": notes}
        commit["generation"] = self.generation or 0
        self._writing = self._writer.submit(self._write, arrays, json.loads(json.dumps(commit)))

    def wait(self) -> None:
        """Returns when the last save is committed, or raises what stopped it."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def raise_if_failed(self) -> None:
        if not self.is_writing:
            self.wait()

    def intact(self) -> Iterator[Checkpoint]:
        """The whole checkpoints, newest first. A damaged one is passed over with a message."""
        return filter(None, map(self.open, self._own(or_unreadable=True)))

    def open(self, step: int) -> Checkpoint | None:
        folder = self._folder(step)
        try:
            commit = self._read_commit(step)
            if commit["format"] <= FORMAT_VERSION:
                if storage.fingerprint(storage.join(folder, _STATE)) != commit["fingerprint"]:
                    raise ValueError(f"{_STATE} is cut off or corrupt")
                return Checkpoint(folder, step, commit["notes"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            if isinstance(error, UsageError) and not isinstance(error, FileNotFoundError):
                raise  # it cannot be read, which does not make it damaged
            say(f"Passing over the damaged checkpoint {folder}: {error}")
            return None
        raise UsageError(f"{folder} was written by a newer tpukit. Upgrade tpukit to resume it.")

    def any(self) -> bool:
        return bool(self._own(or_unreadable=True))

    def start_afresh(self) -> None:
        """Disowns the checkpoints that are there. The next save removes them."""
        generations = map(self._generation_of, self._committed())
        self.generation = 1 + max((each for each in generations if each is not None), default=-1)

    def discard_after(self, step: int) -> None:
        """Removes what a run that goes on from `step` would mistake for its own future."""
        for later in (other for other in self._steps() if other > step):
            self._remove(later)

    def _write(self, arrays: Mapping[str, np.ndarray], commit: dict[str, Any]) -> None:
        step = commit["step"]
        for wait in (*RETRY_SECONDS, None):
            try:
                self._commit(arrays, commit)
                self._prune(commit["keep"])
                return
            except BusyError:
                raise
            except TpukitError as error:
                if wait is None or self.hurried():
                    raise StorageError(
                        f"{error}\nThe checkpoint of step {step:,} could not be saved. Earlier "
                        "ones are untouched: mend this, and run the same command again."
                    ) from None
                say(f"{error} Trying the checkpoint of step {step:,} again in {wait} s.")
                deadline = time.monotonic() + wait
                while time.monotonic() < deadline and not self.hurried():
                    time.sleep(0.1)

    def _commit(self, arrays: Mapping[str, np.ndarray], commit: dict[str, Any]) -> None:
        """A step that is saved a second time is staged, as the first may be the only checkpoint."""
        folder = self._folder(commit["step"])
        with contextlib.ExitStack() as stack:
            if self._is_committed(commit["step"]):
                folder = stack.enter_context(storage.replacing(folder, [_COMMIT]))
            commit["fingerprint"] = save_tensors(storage.join(folder, _STATE), arrays)
            storage.write_bytes(storage.join(folder, _COMMIT), json.dumps(commit).encode())

    def _prune(self, keep: int | None) -> None:
        """Runs only after a commit, so the newest checkpoint is known to be good."""
        kept = {*self._own(or_unreadable=False)[: self.limit], keep}
        for step in self._steps():
            if step not in kept:
                self._remove(step)

    def _remove(self, step: int) -> None:
        storage.remove(storage.join(self._folder(step), _COMMIT))
        storage.remove(self._folder(step))

    def _read_commit(self, step: int) -> dict[str, Any]:
        return json.loads(storage.read_bytes(storage.join(self._folder(step), _COMMIT)))

    def _folder(self, step: int) -> str:
        return storage.join(self.folder, f"step-{step:09d}")

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{9})", name) for name in storage.list_folder(self.folder))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def _own(self, or_unreadable: bool) -> list[int]:
        if self.generation is None:
            return self._committed()
        wanted = (self.generation, None) if or_unreadable else (self.generation,)
        return [step for step in self._committed() if self._generation_of(step) in wanted]

    def _generation_of(self, step: int) -> int | None:
        try:
            return int(self._read_commit(step).get("generation", 0))
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            return None

    def _committed(self) -> list[int]:
        return list(filter(self._is_committed, self._steps()))

    def _is_committed(self, step: int) -> bool:
        storage.settle(self._folder(step))
        return storage.exists(storage.join(self._folder(step), _COMMIT))

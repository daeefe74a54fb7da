"""Saves a run of `fit` as it goes and when it is told to stop, and resumes it."""

import contextlib
import functools
import inspect
import os
import signal
import time
import traceback
from types import FrameType

from tpukit import storage
from tpukit.callbacks import state
from tpukit.callbacks.base import Callback, Logs
from tpukit.checkpoints import store
from tpukit.console import say
from tpukit.errors import UsageError
from tpukit.training.loop import SAVE_SECONDS
from tpukit.training.signals import StopRequest


class Checkpoint(Callback):
    """Saves the weights, the optimizer and the place in the run. The same script resumes from them.

    It saves after each epoch, every `save_steps` steps (by default, every ten minutes), and on
    SIGTERM or Ctrl-C, which then end the process as they would have. To resume the data as well,
    give `fit` a `steps_per_epoch` and a repeating dataset that skips `step` batches.
    """

    def __init__(
        self, folder: str | os.PathLike, save_steps: int | None = None, save_total_limit: int = 2
    ) -> None:
        super().__init__()
        if save_total_limit < 1 or (save_steps is not None and save_steps < 1):
            raise UsageError("save_steps and save_total_limit must be 1 or more.")
        self.folder, self.save_steps = os.fspath(folder), save_steps
        self._store = store.CheckpointStore(self.folder, save_total_limit)
        self._during_fit = contextlib.ExitStack()
        self._stop = StopRequest()
        self._data_resumes = False

    @property
    def step(self) -> int:
        """The number of batches that the saved run has trained on; 0 if there is none."""
        self._data_resumes = True
        return self._latest.step if self._latest else 0

    @functools.cached_property
    def _latest(self) -> store.Checkpoint | None:
        self._store.wait()
        return next(self._store.intact(), None)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.in_trainer:
            say(f"tpukit.train keeps its own checkpoints in output_dir, and none in {self.folder}.")
            return
        self._during_fit.close()  # if an exception ended the last fit
        storage.check_writable(self.folder)
        self._step = self._batch = self._epoch = 0
        if latest := self._latest:
            self._resume(latest)
        del self._latest
        if self.is_chief:
            self._store.discard_after(self._step)
        self._saved_step, self._saved_at = self._step, time.monotonic()
        self._stop = StopRequest()
        # Keras tells no callback when an exception ends `fit`, so ask the stack if it still runs.
        this_fit = _running_fits()[:1]
        heeded = lambda: any(frame in this_fit for frame in _running_fits())  # noqa: E731
        self._during_fit.enter_context(self._stop.listening(heeded))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if not self.in_trainer:
            self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.in_trainer or batch < self._batch:  # a step that the resumed run had already made
            return
        self._step += batch + 1 - self._batch
        self._batch = batch + 1
        if self.save_steps:
            is_due = self._step // self.save_steps > self._saved_step // self.save_steps
        else:
            is_due = time.monotonic() - self._saved_at > SAVE_SECONDS
        self._check_stop()
        self._store.raise_if_failed()
        if is_due and not self._epoch_is_over:  # the end of an epoch has its own
            self._save()

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._check_stop()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self.in_trainer:
            self._epoch, self._batch = epoch + 1, 0
            self._check_stop()
            self._save()

    def on_train_end(self, logs: Logs = None) -> None:
        self._during_fit.close()
        self._store.wait()
        if number := self._stop.signal_number:  # it came after the last save
            self._stop.signal_number = 0
            signal.raise_signal(number)

    @property
    def _epoch_is_over(self) -> bool:
        return self._batch >= (self.params.get("steps") or float("inf"))

    def _resume(self, latest: store.Checkpoint) -> None:
        if not self.model.built:
            raise UsageError(f"To resume from {self.folder}, build the model before calling fit.")
        variables = state.variables(self.model)
        if len(variables) != latest.notes.get("variables"):
            raise UsageError(f"{latest.folder} was saved from another model or optimizer.")
        latest.restore(variables)
        self._step, self._epoch = latest.step, latest.notes["epoch"]
        self._batch = latest.notes["batch"] if self.params.get("steps") else 0
        self._during_fit.enter_context(state.starting_at(self.model, self._epoch, self._batch))
        say(f"Resuming from step {latest.step:,}, in {self.folder}.")
        if not self._data_resumes:
            say("The data starts from its beginning, unless it skips `checkpoint.step` batches.")

    def _save(self) -> None:
        variables = state.variables(self.model)
        epoch, batch = (self._epoch + 1, 0) if self._epoch_is_over else (self._epoch, self._batch)
        if self.is_chief:
            notes = {"epoch": epoch, "batch": batch, "variables": len(variables)}
            self._store.save(self._step, variables, notes, keep=None)
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _check_stop(self) -> None:
        if not (number := self._stop.signal_number):
            return
        if self._epoch_is_over:
            # A resumed run starts at the next epoch, so this one's callbacks must run first. The
            # save is for the case that the process is killed before they have.
            if self._saved_step < self._step:
                self._save()
            return
        self._stop.signal_number = 0
        self._save()
        self.on_train_end()
        say(f"Stopped and saved at step {self._step:,}. The same script resumes.")
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _running_fits() -> list[FrameType]:
    stack = traceback.walk_stack(inspect.currentframe())
    return [frame for frame, _ in stack if frame.f_code.co_name == "fit"]

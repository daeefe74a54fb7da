"""Saves a run of `fit` as it goes and when it is told to stop, and resumes it."""

import os
import signal
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tpukit.callbacks import identity
from tpukit.callbacks.base import Logs, Saver
from tpukit.callbacks.position import Position
from tpukit.console import count, say
from tpukit.errors import UsageError
from tpukit.keras_fit import calls
from tpukit.keras_fit.lines.base import Fit, Line
from tpukit.runs import store
from tpukit.training.loop import SAVE_SECONDS
from tpukit.training.signals import StopRequest


class Checkpoint(Saver):
    """Saves the weights, the optimizer and the place in the run. The same script resumes from them.

    It saves after each epoch, every `save_steps` steps (by default, every ten minutes), and on
    SIGTERM or Ctrl-C, which then end the process as they would have. A resumed run reads through
    the batches that are done, unless its data skips `step` batches by itself.

    Args:
        allow_changes: Resume even if the data, the loss or a setting is not the saved run's.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        save_steps: int | None = None,
        save_total_limit: int = 2,
        allow_changes: bool = False,
    ) -> None:
        super().__init__(folder)
        if save_total_limit < 1 or (save_steps is not None and save_steps < 1):
            raise UsageError("save_steps and save_total_limit must be 1 or more.")
        self.save_steps, self.allow_changes = save_steps, allow_changes
        self._store = store.CheckpointStore(self.folder, save_total_limit)
        self._store.hurried = lambda: bool(self._stop.signal_number)
        self._stop = StopRequest()
        self._step_was_read = False
        self._step = self._epoch = self._batch = self._saved_step = 0
        self._saved_at = 0.0

    @property
    def step(self) -> int:
        """The number of batches that the saved run has trained on; 0 if there is none."""
        self._step_was_read = True
        self._store.wait()
        return next((checkpoint.step for checkpoint in self._store.intact()), 0)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.in_trainer:
            say(f"tpukit.train keeps its own checkpoints in output_dir, and none in {self.folder}.")
            return
        if not (call := next(calls.running("Model", "fit"), None)):
            raise UsageError("Checkpoint resumes Keras's fit, and no other training loop.")
        super().on_train_begin()
        try:
            self._begin(dict(call.f_locals))
        except BaseException:
            self._held.close()
            raise
        self._stop = StopRequest()
        self._held.enter_context(self._stop.listening(lambda: calls.is_running(call)))
        self._held.callback(self._store.wait)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._cut_short = epoch, False

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.in_trainer:
            return
        self._step += batch + 1 - self._batch
        self._batch = batch + 1
        if self.save_steps:
            is_due = self._step // self.save_steps > self._saved_step // self.save_steps
        else:
            is_due = time.monotonic() - self._saved_at > SAVE_SECONDS
        self._check_stop()
        self._store.raise_if_failed()
        if not self._epoch_is_over:  # the end of an epoch has its own save
            self._cut_short = bool(self._model.stop_training)
            if is_due or self._cut_short:
                self._save()

    def on_test_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._check_stop()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not (self.in_trainer or self._cut_short):
            self._epoch, self._batch = epoch + 1, 0
            self._check_stop()
            self._save()

    def on_train_end(self, logs: Logs = None) -> None:
        super().on_train_end()
        if number := self._stop.signal_number:  # it came after the last save
            self._stop.signal_number = 0
            signal.raise_signal(number)

    @property
    def _epoch_is_over(self) -> bool:
        return self._batch >= (self.params.get("steps") or float("inf"))

    def _begin(self, fit: Fit) -> None:
        self._step = self._batch = self._epoch = 0
        self._run = identity.of_run(fit, self.params.get("steps"))
        self._skipped = identity.skipped(fit["x"])  # by the data at step 0
        if latest := next(self._store.intact(), None):
            self._resume(latest, fit)
        if self.devices.is_chief:
            self._store.discard_after(self._step)
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _resume(self, latest: store.Checkpoint, fit: Fit) -> None:
        if not self.model.built:
            raise UsageError(f"To resume from {self.folder}, build the model before calling fit.")
        variables, notes = variables_of(self.line), latest.notes
        if len(variables) != notes.get("variables"):
            raise UsageError(f"{latest.folder} was saved from another model or optimizer.")
        self._step, self._epoch, self._batch = latest.step, notes["epoch"], notes["batch"]
        saved, rate = notes.get("run", {}), self._run.get(identity.RATE)
        self._check_same_run(saved, fit)
        replay = not self._data_skips(notes, fit) and self._epoch < fit["epochs"]
        optimizer = self.model.optimizer
        live_step, live_rate = int(optimizer.iterations.numpy()), _rate(optimizer)
        latest.restore(variables)
        if rate is not None and saved.get(identity.RATE) not in (None, rate):
            optimizer.learning_rate = rate
        elif live_step == optimizer.iterations.numpy() and live_rate != _rate(optimizer):
            optimizer.learning_rate = live_rate  # the script has set it between two calls of fit
        self._run = {**saved, **self._run}
        if planned_for := notes.get("planned_for"):  # dropout's draws follow from the plan
            self.model.planned_for = planned_for
        say(f"Resuming from step {latest.step:,}, in {self.folder}.")
        if replay:
            say("Reading the data up to that step.")
        self._held.enter_context(Position(self.line, fit, self._epoch, self._batch, replay))

    def _check_same_run(self, saved: Mapping[str, Any], fit: Fit) -> None:
        if not fit["initial_epoch"] <= self._epoch <= fit["epochs"] - (self._batch > 0):
            raise UsageError(
                f"The run in {self.folder} has finished {count(self._epoch, 'epoch')}, which does "
                f"not fit initial_epoch={fit['initial_epoch']} and epochs={fit['epochs']}."
            )
        if (changes := identity.changes(saved, self._run)) and not self.allow_changes:
            raise UsageError(
                f"{self.folder} holds another run: {'; '.join(changes)}. Choose another folder or, "
                "to go on from that run all the same, pass allow_changes=True."
            )

    def _data_skips(self, notes: Mapping[str, Any], fit: Fit) -> bool:
        """Whether the script has moved its data on to the saved step."""
        if (now := self._skipped) is None:  # arrays cannot, and a generator does not show it
            return self._step_was_read and isinstance(fit["x"], Iterator)
        self._skipped = notes.get("skipped", 0 if self._step_was_read else now) or 0
        if (now - self._skipped) % max(self._step, 1):
            raise UsageError(
                f"The data skips {now - self._skipped:,}, but the run in {self.folder} is at step "
                f"{self._step:,}. Make the dataset again, skipping `checkpoint.step` batches."
            )
        return now != self._skipped

    def _save(self) -> None:
        variables = variables_of(self.line)
        epoch, batch = (self._epoch + 1, 0) if self._epoch_is_over else (self._epoch, self._batch)
        if self.devices.is_chief:
            notes = {"epoch": epoch, "batch": batch, "variables": len(variables)}
            about = {"run": self._run, "skipped": self._skipped}
            about["planned_for"] = getattr(self.model, "planned_for", None)
            self._store.save(self._step, variables, notes | about, keep=None)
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
        with self._held:
            self._save()
        self._stop.signal_number = 0
        say(f"Stopped and saved at step {self._step:,}. The same script resumes.")
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def variables_of(line: Line) -> dict[str, Any]:
    """Named by position and shape: Keras's own names change from one process to the next."""
    groups = {"model": line.model.variables, "optimizer": line.optimizer_variables()}
    return {
        f"{group}/{index}/{'x'.join(map(str, variable.shape))}": variable
        for group, members in groups.items()
        for index, variable in enumerate(members)
    }


def _rate(optimizer: Any) -> float | None:
    """None for a schedule, where a legacy optimizer gives that in place of its value."""
    rate = optimizer.learning_rate
    return None if callable(rate) else float(rate.numpy() if hasattr(rate, "numpy") else rate)

"""The outer loop: plain Python that runs the compiled step, and evaluates, reports and saves."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from tpukit.config import Config
from tpukit.console import say
from tpukit.data import cache
from tpukit.data.manifest import Records
from tpukit.errors import DivergedError, StoppedError, StorageError, UsageError
from tpukit.runs.store import CheckpointStore
from tpukit.training.history import History, rates
from tpukit.training.inference import Inference
from tpukit.training.journal import Journal
from tpukit.training.progress import Progress
from tpukit.training.signals import StopRequest
from tpukit.training.updater import Updater

SAVE_SECONDS = 600
_POLL_SECONDS = 0.02
_CALL_SECONDS = 5  # the most that an accelerator works without hearing of a signal


@dataclasses.dataclass
class Loop:
    config: Config
    updater: Updater
    history: History
    total_steps: int
    steps_per_epoch: int
    checkpoints: CheckpointStore
    validation: Inference | None
    callbacks: Sequence[keras.callbacks.Callback] = ()
    sources: Sequence[Records] = ()  # all that the run reads
    validates_each_epoch: bool = False  # even if neither a best nor a callback needs it

    def __post_init__(self) -> None:
        self._engine, self._network = self.updater.engine, self.updater.network
        self._stop = StopRequest()
        self._heard = 0  # the signal that any host has had
        self.checkpoints.hurried = lambda: bool(self._signal_number)
        self._saved_step, self._saved_at = self.history.step, time.monotonic()
        self._seconds_per_update = float("inf")
        self._scores: dict[str, float] = {}
        output = self.config.output
        is_wanted = self.validates_each_epoch or output.best_metric or self.callbacks
        by_epoch = self.steps_per_epoch if is_wanted else None
        self._eval_steps = (output.eval_steps or by_epoch) if self.validation else None
        self._hooks = keras.callbacks.CallbackList(
            list(self.callbacks),
            model=self._network,
            epochs=-(-self.total_steps // self.steps_per_epoch),
            steps=self.steps_per_epoch,
            verbose=0,
        )

    def run(self) -> dict[str, float]:
        """Trains to the end. Returns the scores of the weights that it leaves in the network."""
        history = self.history
        self._network.stop_training = False
        with self._heeding_signals(), self._reporting() as report:
            self._hooks.on_train_begin()
            try:
                while True:
                    self._close_step(report)
                    if self._is_over:
                        break
                    self._check_stop()
                    self._advance(report.progress)
                self._await_checkpoint()
            except StoppedError:
                self._save()
                self._await_checkpoint()
                raise
            finally:
                self.checkpoints.wait()
        took_best = self._load_best()  # first, so that a callback saves what the run exports
        self._hooks.on_train_end(history.lines[-1])
        if took_best or self.callbacks or not self._scores:
            return self.validation.evaluate() if self.validation else {}
        return self._scores

    @property
    def _signal_number(self) -> int:
        return self._stop.signal_number or self._heard

    @property
    def _is_over(self) -> bool:
        history = self.history
        return history.step >= self.total_steps or history.stopped_early or self._is_out_of_patience

    @property
    def _is_out_of_patience(self) -> bool:
        patience = self.config.output.early_stopping_patience
        return patience is not None and self.history.evaluations_since_best >= patience

    def _advance(self, progress: Progress) -> None:
        history = self.history
        epoch, batch = divmod(history.step, self.steps_per_epoch)
        if batch == 0 or self._seconds_per_update == float("inf"):
            self._hooks.on_epoch_begin(epoch)
        self._hooks.on_train_batch_begin(batch)

        updates, started = self._updates_for_call(), time.perf_counter()
        report = self.updater.run(updates)
        seconds = time.perf_counter() - started
        if report["diverged"]:
            span = f"{history.step + 1:,}" + (f" to {history.step + updates:,}" * (updates > 1))
            raise DivergedError(
                f"The loss or its gradient stopped being finite at step {span}. That update "
                "reached neither the weights nor a checkpoint. Try a lower --learning_rate."
            )
        self._seconds_per_update = seconds / updates
        history.add(updates, report, seconds)
        self._scores = {}

        logs = rates(history.window, self.updater.mfu_per_token)
        progress.advance(history.step, logs)
        counts = {"examples": report["examples"], "tokens": report["tokens"]}
        self._hooks.on_train_batch_end(batch + updates - 1, {**logs, **counts})
        self._heed_callbacks()

    def _heed_callbacks(self) -> None:
        """One host's callbacks stop them all."""
        if self.callbacks:
            asked = self._engine.from_each_process(int(self._network.stop_training))
            self.history.stopped_early |= any(asked)

    def _updates_for_call(self) -> int:
        """As many as an accelerator can run before Python is next needed."""
        kind = self._engine.accelerator.kind
        if kind == "cpu" or (kind == "gpu" and self.callbacks):  # these hear of every batch
            return 1
        step, output = self.history.step, self.config.output
        periods = (output.logging_steps, output.save_steps, self._eval_steps, self.steps_per_epoch)
        most = min(self.total_steps - step, _CALL_SECONDS // self._seconds_per_update)
        # Each host has a clock of its own, and all must make the same number.
        return min(self._engine.from_each_process(updates_before_next(step, periods, most)))

    def _close_step(self, report: "_Report") -> None:
        """Does whatever is due after the current step. A resumed run may find it half done."""
        history, output = self.history, self.config.output
        unreported = history.reported < history.step
        if unreported:
            if self._eval_steps and (self._due(self._eval_steps) or self._is_over):
                self._evaluate()
            if self._due(self.steps_per_epoch) or self._is_over:
                scores = {f"val_{name}": score for name, score in self._scores.items()}
                logs = {**rates(history.window, None), **scores}
                self._hooks.on_epoch_end((history.step - 1) // self.steps_per_epoch, logs)
                self._heed_callbacks()
            if self._scores or self._due(output.logging_steps) or self._is_over:
                report.line(history.close_line(self.updater.mfu_per_token, self._scores))
            history.reported = history.step

        self.checkpoints.raise_if_failed()
        is_due = self._due(output.save_steps) if output.save_steps else self._is_overdue()
        if is_due or self._is_over or history.best_step == history.step:
            self._save(again=unreported)

    def _due(self, period: int) -> bool:
        return self.history.step % period == 0

    def _is_overdue(self) -> bool:
        overdue = time.monotonic() - self._saved_at > SAVE_SECONDS
        return any(self._engine.from_each_process(int(overdue)))

    def _evaluate(self) -> None:
        assert self.validation is not None
        history, output = self.history, self.config.output
        self._hooks.on_test_begin()
        self._scores = self.validation.evaluate(between_passes=self._check_stop)
        self._hooks.on_test_end(self._scores)
        if output.best_metric:
            history.compare(output.best_metric, self._scores[output.best_metric])
            if self._is_out_of_patience:
                say(f"Stopping early: {output.best_metric} was best at step {history.best_step:,}.")

    def _save(self, again: bool = False) -> None:
        """Every host calls this at the same step."""
        history = self.history
        self._await_checkpoint()
        for records in self.sources:
            cache.check_unchanged(records)
        if again or history.step > self._saved_step:
            arrays, notes = self.updater.snapshot(), dataclasses.asdict(history)
            if self._engine.is_chief:
                self.checkpoints.save(history.step, arrays, notes, history.best_step)
        self._saved_step, self._saved_at = history.step, time.monotonic()

    def _await_checkpoint(self) -> None:
        """The hosts wait together, so that a signal to any of them ends the first one's retries."""
        while any(self._engine.from_each_process(int(self.checkpoints.is_writing))):
            self._hear()
            time.sleep(_POLL_SECONDS)
        failure = StorageError("The first host could not save a checkpoint. Its message says why.")
        with self._engine.failing_together(failure):
            self.checkpoints.wait()

    def _hear(self) -> int:
        self._heard = max(self._engine.from_each_process(self._stop.signal_number))
        return self._heard

    def _check_stop(self) -> None:
        if number := self._hear():
            raise StoppedError(
                f"Stopped and saved at step {self.history.step:,}. The same command resumes.",
                number,
            )

    def _load_best(self) -> bool:
        history = self.history
        wanted = self.config.output.load_best_model_at_end is not False
        if not wanted or history.best_step in (None, history.step):
            return False
        best = self.checkpoints.open(history.best_step or 0)
        if best is None:
            raise UsageError(
                f"The best weights, those of step {history.best_step:,}, are damaged or gone, so "
                f"nothing was exported. To train again, remove {self.checkpoints.folder} and give "
                "the same command. To export the last weights, add --load_best_model_at_end=false "
                f"--metric_for_best_model={self.config.output.best_metric}."
            )
        say(f"Taking the best weights, from step {best.step:,}.")
        with self._engine.loading():
            best.restore(self.updater.state())
        return True

    @contextlib.contextmanager
    def _heeding_signals(self) -> Iterator[None]:
        with self._stop.listening():
            try:
                yield
            except StorageError as error:
                if not (number := self._signal_number):
                    raise
                raise StoppedError(f"Stopped by a signal. {error}", number) from None

    @contextlib.contextmanager
    def _reporting(self) -> Iterator["_Report"]:
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(Progress(self.history.step, self.total_steps))
            sinks: list[Callable[[Any], None]] = [progress.log]
            if self._engine.is_chief:
                journal = Journal(self.config.require("output_dir"), self.history.lines)
                sinks.append(stack.enter_context(journal).write)
            yield _Report(progress, sinks)


@dataclasses.dataclass(frozen=True)
class _Report:
    progress: Progress
    sinks: Sequence[Callable[[Any], None]]

    def line(self, line: dict[str, Any]) -> None:
        for sink in self.sinks:
            sink(line)


def updates_before_next(step: int, periods: Sequence[int | None], most: float) -> int:
    """Updates from `step` to the next multiple of any period: at least 1, and at most `most`."""
    return int(max(1, min(most, *(period - step % period for period in periods if period))))

"""Writes the scores of an evaluation as JSON."""

import os

import numpy as np

from tpukit import storage
from tpukit.callbacks.base import Callback, Logs
from tpukit.runs.results import write_scores


class EvalResults(Callback):
    """Keeps the latest scores of `evaluate`, or of validation, in `<run_name>_eval_res.json`."""

    def __init__(self, folder: str | os.PathLike, run_name: str = "run") -> None:
        super().__init__()
        self.folder, self.run_name = os.fspath(folder), run_name

    def on_train_begin(self, logs: Logs = None) -> None:
        storage.check_writable(self.folder)

    def on_test_end(self, logs: Logs = None) -> None:
        if self.devices.is_chief:
            scores = {name: np.asarray(score).tolist() for name, score in (logs or {}).items()}
            write_scores(self.folder, self.run_name, scores)

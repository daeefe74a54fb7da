"""Saves the model and its tokenizer as a Hugging Face folder."""

import os
from typing import Any

from tpukit.callbacks.base import Logs, Saver
from tpukit.errors import UsageError
from tpukit.hub import export
from tpukit.keras_fit.calls import is_a


class SavePretrained(Saver):
    """Saves when training ends and, with `every_epoch`, over the same folder after each epoch.

    The folder's model is replaced only by a whole one.
    """

    def __init__(
        self, folder: str | os.PathLike, tokenizer: Any | None = None, every_epoch: bool = False
    ) -> None:
        super().__init__(folder)
        self.tokenizer, self.every_epoch = tokenizer, every_epoch

    def on_train_begin(self, logs: Logs = None) -> None:
        if not hasattr(self.model, "save_pretrained"):
            raise UsageError(
                f"{type(self.model).__name__} has no save_pretrained. SavePretrained takes a model "
                "from tpukit.from_pretrained or transformers; for another, use ModelCheckpoint."
            )
        super().on_train_begin()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.every_epoch:
            self._save()

    def on_train_end(self, logs: Logs = None) -> None:
        with self._held:
            self._save()

    def _save(self) -> None:
        if not self.devices.is_chief:
            return
        if self.in_trainer or is_a(self.model, "PretrainedModel"):
            self.model.save_pretrained(self.folder, self.tokenizer)
        else:
            export.save_pretrained(self.folder, self.model, self.tokenizer)

"""Saves the model and its tokenizer as a Hugging Face folder."""

import os
from typing import Any

from tpukit import storage
from tpukit.callbacks.base import Callback, Logs
from tpukit.errors import UsageError
from tpukit.models.export import MODEL_FILES
from tpukit.models.keras_model import PretrainedModel
from tpukit.models.tokenizer import TOKENIZER_FILES, publish


class SavePretrained(Callback):
    """Saves when training ends and, with `every_epoch`, over the same folder after each epoch."""

    def __init__(
        self, folder: str | os.PathLike, tokenizer: Any | None = None, every_epoch: bool = False
    ) -> None:
        super().__init__()
        self.folder, self.tokenizer, self.every_epoch = os.fspath(folder), tokenizer, every_epoch

    def on_train_begin(self, logs: Logs = None) -> None:
        if not hasattr(self.model, "save_pretrained"):
            raise UsageError(
                f"{type(self.model).__name__} has no save_pretrained. SavePretrained takes a model "
                "from tpukit.from_pretrained or transformers; for another, use ModelCheckpoint."
            )
        storage.check_writable(self.folder)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.every_epoch:
            self._save()

    def on_train_end(self, logs: Logs = None) -> None:
        self._save()

    def _save(self) -> None:
        if not self.is_chief:
            return
        if self.in_trainer or isinstance(self.model, PretrainedModel):
            self.model.save_pretrained(self.folder, self.tokenizer)
        elif self.tokenizer is None:  # transformers would prefer older files in another format
            publish(self.folder, [self.model], MODEL_FILES)
        else:
            publish(self.folder, [self.model, self.tokenizer], MODEL_FILES + TOKENIZER_FILES)

"""What a trained model notes of its training, as defaults for `evaluate`, `predict` and `load`."""

from collections.abc import Mapping
from typing import Any

from tpukit.config import Config, ignored_by_first_release
from tpukit.data.manifest import Manifest

AS_WRITTEN = "labels_as_written"  # what an export notes, since those of 0.1.0 were not
_FLAGS = (
    *("task", "max_seq_length", "doc_stride"),
    *("line_by_line", "mlm_probability", "whole_word_mask", "loss"),
)


def notes_of(config: Config, manifest: Manifest) -> dict[str, Any]:
    used = {**config.options(), **manifest.settings}
    if "window_length" in used:  # Given as a flag, the model's limit would be their length.
        used["max_seq_length"] = None
    flags = {name: used[name] for name in _FLAGS if name != "loss" or used[name]}
    return {**flags, "columns": manifest.columns, AS_WRITTEN: True}


def recalled(config: Config, notes: Mapping[str, Any]) -> Config:
    """`config`, with the model's own flags where it has none. Another task takes the length."""
    if not notes.get(AS_WRITTEN):
        notes = {**notes, **ignored_by_first_release(notes)}
    names = _FLAGS if config.task.task in (None, notes.get("task")) else ("max_seq_length",)
    own = {name: notes[name] for name in names if name in notes and name not in config.given}
    return Config.from_options(**{**config.options(), **own})

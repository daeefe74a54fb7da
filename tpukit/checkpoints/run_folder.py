"""Decides what a run may do with its output folder: start, resume, or leave it alone.

run.json notes what the run computes, and once it has finished, its results.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tpukit import storage
from tpukit.checkpoints.store import CheckpointStore
from tpukit.config import OutputOptions
from tpukit.errors import UsageError
from tpukit.models.export import MODEL_FILES
from tpukit.models.tokenizer import TOKENIZER_FILES

FORMAT_VERSION = 1
_RECORD = "run.json"
_REPLACED = (*MODEL_FILES, *TOKENIZER_FILES, "checkpoints", "tensorboard", "metrics.jsonl")
_ELSEWHERE = "Choose another --output_dir, or add --overwrite_output_dir to replace it."


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a run computes. Runs that differ only in their mechanics have the same identity."""

    maths: Mapping[str, Any]  # by the name of the flag
    steps: int
    ending: Mapping[
        str, Any
    ]  # what may change: a finished run then ends again, from its checkpoint


class RunFolder:
    def __init__(self, path: str, options: OutputOptions) -> None:
        self.path, self._overwrite = path, options.overwrite_output_dir
        self.checkpoints = CheckpointStore(
            storage.join(path, "checkpoints"), options.save_total_limit
        )
        self._record = read_record(path, replaceable=self._overwrite)
        at_risk = set(_REPLACED).intersection(storage.list_folder(path))
        if at_risk and self._record is None and not self._overwrite:
            what = "a model" if at_risk & set(MODEL_FILES) else "files that a run replaces"
            raise UsageError(
                f"{path} already holds {what} ({', '.join(sorted(at_risk))}). {_ELSEWHERE}"
            )

    def continues(self, identity: Identity) -> bool:
        """Whether the folder holds this run. Raises if it holds another that would be lost."""
        record = self._record
        if record is None or not (record["finished"] or self.checkpoints.any()):
            return False
        before, now = record["maths"], json.loads(json.dumps(identity.maths))
        changes = [_change(k, before.get(k), now[k]) for k in now if before.get(k) != now[k]]
        if identity.steps < record["steps"] and not changes:
            changes.append(f"it had {record['steps']:,} updates, and now has {identity.steps:,}")
        if not changes and not self.checkpoints.any() and self.results(identity) is None:
            changes.append("it has finished, and cannot go on since its checkpoints are gone")
        if self._overwrite:
            return not changes and not record["finished"]
        if changes:
            raise UsageError(f"{self.path} holds another run: {'; '.join(changes)}. {_ELSEWHERE}")
        return True

    def results(self, identity: Identity) -> dict[str, Any] | None:
        """What the run returned, if it has finished and its model is still there."""
        record = self._record
        same = record and (record["steps"], record["ending"]) == (identity.steps, identity.ending)
        if record and same and record["finished"]:
            files = set(storage.list_folder(self.path))
            return record["results"] if {"config.json", "model.safetensors"} <= files else None
        return None

    def begin(self, identity: Identity, resumed_step: int) -> None:
        self.checkpoints.discard_after(resumed_step)
        self._write(identity, finished=False)

    def finish(self, identity: Identity, results: Mapping[str, Any]) -> None:
        self._write(identity, finished=True, results=results)

    def _write(self, identity: Identity, **status: Any) -> None:
        record = {"format": FORMAT_VERSION, **dataclasses.asdict(identity), **status}
        storage.write_bytes(storage.join(self.path, _RECORD), json.dumps(record, indent=2).encode())


def read_record(folder: str, replaceable: bool = False) -> dict[str, Any] | None:
    """What run.json says, or None if there is none, or if it is unreadable but `replaceable`."""
    path = storage.join(folder, _RECORD)
    if not storage.exists(path):
        return None
    content = storage.read_bytes(path)
    try:
        record = json.loads(content)
        if record["format"] <= FORMAT_VERSION:
            return {"results": None, **record, "maths": dict(record["maths"])}
    except (ValueError, KeyError, TypeError):
        if replaceable:
            return None
        raise UsageError(f"{path} is damaged, or is not tpukit's. {_ELSEWHERE}") from None
    raise UsageError(f"{folder} was written by a newer tpukit. Upgrade tpukit to resume it.")


def _change(name: str, before: Any, now: Any) -> str:
    if name in ("train_files", "test_files", "tokenizer", "model_content"):  # only a hash is known
        return f"the content of --{name.removesuffix('_content')} has changed"
    return f"--{name} was {before}, and now is {now}"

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

FORMAT_VERSION = 1
_RECORD = "run.json"
_ELSEWHERE = "Choose another --output_dir, or add --overwrite_output_dir to replace it."


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a run computes. Runs that differ only in their mechanics have the same identity."""

    maths: Mapping[str, Any]  # by the name of the flag
    steps: int


class RunFolder:
    def __init__(self, path: str, options: OutputOptions) -> None:
        self.path, self._overwrite = path, options.overwrite_output_dir
        self.checkpoints = CheckpointStore(
            storage.join(path, "checkpoints"), options.save_total_limit
        )
        self._record = self._read()
        models = set(MODEL_FILES).intersection(storage.list_folder(path))
        if models and self._record is None and not self._overwrite:
            raise UsageError(f"{path} already holds a model ({min(models)}). {_ELSEWHERE}")

    def continues(self, identity: Identity) -> bool:
        """Whether the folder holds this run. Raises if it holds another that would be lost."""
        record = self._record
        if record is None or not (record["finished"] or self.checkpoints.any()):
            return False
        before, now = record["maths"], json.loads(json.dumps(identity.maths))
        changes = [_change(k, before.get(k), now[k]) for k in now if before.get(k) != now[k]]
        if identity.steps < record["steps"] and not changes:
            changes.append(f"it had {record['steps']:,} updates, and now has {identity.steps:,}")
        if identity.steps > record["steps"] and not changes and not self.checkpoints.any():
            changes.append("it cannot train for longer, as its checkpoints are gone")
        if self._overwrite:
            return not changes and not record["finished"]
        if changes:
            raise UsageError(f"{self.path} holds another run: {'; '.join(changes)}. {_ELSEWHERE}")
        return True

    def results(self, identity: Identity) -> dict[str, Any] | None:
        """What the run returned, if it has finished and its model is still there."""
        record = self._record
        if record and record["steps"] == identity.steps and record["finished"]:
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

    def _read(self) -> dict[str, Any] | None:
        path = storage.join(self.path, _RECORD)
        if not storage.exists(path):
            return None
        content = storage.read_bytes(path)
        try:
            record = json.loads(content)
            if record["format"] <= FORMAT_VERSION:
                return {"results": None, **record, "maths": dict(record["maths"])}
        except (ValueError, KeyError, TypeError):
            if self._overwrite:
                return None
            raise UsageError(f"{path} is damaged, or is not tpukit's. {_ELSEWHERE}") from None
        raise UsageError(f"{self.path} was written by a newer tpukit. Upgrade tpukit to resume it.")


def _change(name: str, before: Any, now: Any) -> str:
    if name in ("train_files", "test_files", "tokenizer", "model_config"):  # only a hash is known
        return f"the content of --{name.removesuffix('_config')} has changed"
    return f"--{name} was {before}, and now is {now}"

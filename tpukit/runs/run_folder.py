"""Decides what a run may do with its output folder: start, resume, or leave it alone.

run.json notes what the run computes, and once it has finished, its results. A run that overwrites
another also notes that one's record, as `replaces`, which counts until this one has a checkpoint.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpukit import storage
from tpukit.config import OutputOptions, ignored_by_first_release
from tpukit.data.run_files import CHECKPOINTS, FLAGS, PRODUCTS, RECORD, has_finished
from tpukit.errors import UsageError
from tpukit.hub.export import MODEL_FILES, replacing_model
from tpukit.runs.results import write_scores
from tpukit.runs.store import CheckpointStore

FORMAT_VERSION = 2
_ELSEWHERE = "Choose another --output_dir, or add --overwrite_output_dir to replace it."
_VALIDATION = ("validation_files", "validation_split")
_READ_OTHERWISE = (
    "tpukit 0.1.0 began it, and read some labels and empty texts in another way. If the data is "
    "as it was, finish the run with 0.1.0; or keep its flags, and give as --train_files the folder "
    "that 0.1.0's `tpukit prepare` makes of the data. "
)


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a run computes. Runs that differ only in their mechanics have the same identity."""

    maths: Mapping[str, Any]  # by the name of the flag
    steps: int
    ending: Mapping[str, Any]  # if this changes, a finished run ends again, from its checkpoint
    studied: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see `Task.study`
    noted: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of the held-out data


class RunFolder:
    """The folder as it was when this was made. Hold it first, for that to stay true."""

    def __init__(self, path: str, options: OutputOptions) -> None:
        self.path, self._overwrite = path, options.overwrite_output_dir
        self.checkpoints = CheckpointStore(
            storage.join(path, CHECKPOINTS), options.save_total_limit
        )
        record = read_record(path, replaceable=self._overwrite)
        runs = [record, record["replaces"]] if record else []
        self._record = next(filter(self._has_checkpoints, filter(None, runs)), record)
        self._was_displaced = self._record is not record
        self.checkpoints.generation = self._record["generation"] if self._record else 0
        at_risk = set(PRODUCTS).intersection(storage.list_folder(path))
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
        before = record["maths"]
        if record["format"] == 1:
            before = before | ignored_by_first_release(before)
        before, now = json.loads(json.dumps([before, identity.maths]))
        before = {k: [] for k in now if now[k] == []} | before  # a list that it had no flag for
        changes = [_change(k, before.get(k), now[k]) for k in now if before.get(k) != now[k]]
        if identity.steps < record["steps"] and not changes:
            changes.append(f"it had {record['steps']:,} updates, and now has {identity.steps:,}")
        if not changes and not self.checkpoints.any() and self.results(identity) is None:
            changes.append("it has finished, and cannot go on since its checkpoints are gone")
        if self._overwrite:
            return not changes and not record["finished"]
        if changes:
            same_data = all(before.get(k) == now.get(k) for k in ("train_files", "test_files"))
            may_be_release = record["format"] == 1 and not any(now.get(k) for k in _VALIDATION)
            advice = _READ_OTHERWISE * (may_be_release and not same_data) + _ELSEWHERE
            raise UsageError(f"{self.path} holds another run: {'; '.join(changes)}. {advice}")
        return True

    @property
    def studied(self) -> Mapping[str, Any]:
        """What the run took from its data when it began. Its checkpoints depend on that."""
        return (self._record or {}).get("studied", {})

    @property
    def compared_on(self) -> str | None:
        """The digest of the records by which the run picks its best model, if it does."""
        return self._record["maths"].get("test_files") if self._record else None

    def overlaps(self, identity: Identity) -> list[dict[str, Any]]:
        """What the run that this one resumes has counted, if it had the same held-out data."""
        record = self._record
        is_same = record and record["ending"]["test"] == identity.ending["test"]
        return record["noted"].get("overlaps", []) if record and is_same else []

    def results(self, identity: Identity) -> dict[str, Any] | None:
        """What the run returned, if it has finished and its model is still there."""
        record = self._record
        same = record and (record["steps"], record["ending"]) == (identity.steps, identity.ending)
        if record and same and record["finished"] and not self._was_displaced:
            files = set(storage.list_folder(self.path))
            return record["results"] if {"config.json", "model.safetensors"} <= files else None
        return None

    def begin(self, identity: Identity, resumed_step: int, flags: str) -> None:
        replaces = None
        if resumed_step:
            self.checkpoints.discard_after(resumed_step)
        else:
            if self._record and self.checkpoints.any():
                replaces = {**self._record, "replaces": None}
            self.checkpoints.start_afresh()
        if not self._only_scores_again(identity, resumed_step):
            self._write_record(self.path, identity, finished=False, replaces=replaces)
        storage.write_bytes(storage.join(self.path, FLAGS), flags.encode())

    @contextlib.contextmanager
    def finishing(
        self,
        identity: Identity,
        results: Mapping[str, Any],
        scores: Mapping[str, float],
        outdated: Sequence[str],
    ) -> Iterator[str]:
        """Yields a folder for the model, which arrives with its scores and run.json, or none do.

        The files named in `outdated` describe an earlier model, and go with it.
        """
        with replacing_model(self.path, outdated=outdated) as staged:
            yield staged
            if scores:
                write_scores(staged, identity.ending["run_name"], scores)
            self._write_record(staged, identity, finished=True, results=results)

    def _has_checkpoints(self, record: Mapping[str, Any]) -> bool:
        return CheckpointStore(self.checkpoints.folder, 1, record["generation"]).any()

    def _write_record(self, folder: str, identity: Identity, **status: Any) -> None:
        record = {"format": FORMAT_VERSION, **dataclasses.asdict(identity), **status}
        record["generation"] = self.checkpoints.generation
        storage.write_bytes(storage.join(folder, RECORD), json.dumps(record, indent=2).encode())

    def _only_scores_again(self, identity: Identity, resumed_step: int) -> bool:
        """Then the model in the folder is this run's result all along."""
        record = self._record
        if not record or not record["finished"] or self._was_displaced:
            return False
        is_over = record["steps"] == identity.steps and record["results"]["steps"] == resumed_step
        scoring = {key: identity.ending[key] for key in ("test", "run_name")}
        return is_over and record["ending"] | scoring == identity.ending


def check_is_result(model: str) -> None:
    """Refuses a model that a run has yet to replace, as it would pass for that run's result."""
    storage.settle(model)
    if has_finished(model) is not False:
        return
    problem = f"The run in {model} has not finished. Give its `tpukit train` command again."
    if storage.exists(storage.join(model, "config.json")):
        problem += (
            " The model in that folder is an earlier one, which the run will replace. To use it, "
            "copy its files, without run.json, to another folder."
        )
    raise UsageError(problem)


def read_record(folder: str, replaceable: bool = False) -> dict[str, Any] | None:
    """What run.json says, or None if there is none, or if it is unreadable but `replaceable`."""
    storage.settle(folder)
    path = storage.join(folder, RECORD)
    if not storage.exists(path):
        return None
    content = storage.read_bytes(path)
    try:
        record = json.loads(content)
        if record["format"] <= FORMAT_VERSION:
            defaults: dict[str, Any] = {
                "results": None,
                "replaces": None,
                "generation": 0,
                "noted": {},
            }
            return {**defaults, **record, "maths": dict(record["maths"])}
    except (ValueError, KeyError, TypeError):
        if replaceable:
            return None
        raise UsageError(f"{path} is damaged, or is not tpukit's. {_ELSEWHERE}") from None
    raise UsageError(f"{folder} was written by a newer tpukit. Upgrade tpukit to resume it.")


def _change(name: str, before: Any, now: Any) -> str:
    if name.endswith("_files") and None in (before, now):
        return f"--{name} {'did not pick' if before is None else 'no longer picks'} the best model"
    if name.endswith("_files") or name in ("tokenizer", "model_content"):  # only a hash is known
        return f"the content of --{name.removesuffix('_content')} has changed"
    return f"--{name} was {before}, and now is {now}"

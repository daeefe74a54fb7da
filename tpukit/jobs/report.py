"""Writes the report, the scores by class and the model card. A failure costs only these."""

import contextlib
import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tpukit import storage
from tpukit.config import OutputOptions
from tpukit.console import say
from tpukit.data import run_files
from tpukit.data.manifest import Records
from tpukit.data.preparing import Request
from tpukit.data.run_files import CARD, METRICS, REPORT
from tpukit.errors import TpukitError, UsageError
from tpukit.hub.export import MODEL_FILES
from tpukit.jobs.held_out import TEST, VALIDATION, HeldOut
from tpukit.jobs.job import Input, Job
from tpukit.runs.report.summary import Data, Error, Evaluation, Summary
from tpukit.runs.results import class_scores_name, scores_name
from tpukit.tasks.base import Task, TaskWithClasses
from tpukit.tasks.findings import Findings
from tpukit.training.history import History

if TYPE_CHECKING:
    from tpukit.training.inference import Inference

_WEIGHTS = (
    *(name for name in MODEL_FILES if name != "config.json"),
    "model.onnx",
    "saved_model.pb",
)
_EVALUATED = "_eval"  # after the run's name, for the scores by class of `evaluate` beside a model
_SHOWS_TEXTS = b'<meta name="tpukit" content="shows texts">'


class Outcome(NamedTuple):
    """How a model did on one set."""

    data: HeldOut
    scores: Mapping[str, float]
    findings: Findings | None


def replaceable(output: OutputOptions) -> list[str]:
    """The results that a command may replace or remove in --output_dir, beside a model."""
    folder = output.output_dir or ""
    pages = filter(run_files.is_page_name, storage.list_folder(folder))
    return [
        scores_name(output.run_name),
        class_scores_name(output.run_name),
        class_scores_name(output.run_name + _EVALUATED),
        *(name for name in pages if run_files.may_replace(storage.join(folder, name))),
    ]


def refuse_texts_below(folder: str) -> None:
    """Before a first run. It replaces the reports in `folder`, but not those further down."""
    names: Iterable[str] = ()
    with contextlib.suppress(TpukitError):  # The folder may hold what its user cannot read.
        names = storage.details(folder) if run_files.has_finished(folder) is None else ()
    for path in (
        storage.join(folder, name) for name in names if "/" in name and name.endswith(REPORT)
    ):
        if _SHOWS_TEXTS in storage.read_bytes(path):
            raise UsageError(
                f"{path} shows texts, and would be shared with a model in {folder}. Move or "
                "remove it, or choose another --output_dir."
            )


def of_run(
    job: Job, staged: str, records: Records, history: History, outcomes: Sequence[Outcome]
) -> None:
    """Writes to `staged`, whose files arrive in the run's folder with the model."""
    config, task = job.config, job.task
    folder, is_pretrained = config.require("output_dir"), not config.model.from_scratch
    with _dispensable("The report"):
        summary = Summary(
            model=job.source.location,
            task=task.name,
            evaluations=[_evaluation(task, each, shows_texts=False) for each in outcomes],
            training=Data("training", records.name, records.manifest),
            lines=history.lines,
            base_model=job.source.location if is_pretrained and job.source.on_hub else None,
            classes=task.classes if isinstance(task, TaskWithClasses) else (),
            settings=_settings(job, records, history),
        )
        _write_class_scores(staged, config.output.run_name, summary)
        from tpukit.runs.report import pages

        with _dispensable("The model card"):
            if name := _free_name(folder, CARD):
                _write_page(staged, name, pages.card(summary))
        if name := _free_name(folder, REPORT, _other_report(config.output)):
            _write_page(staged, name, pages.report(summary))
            say(f"Report     {storage.join(folder, name)}")


def of_evaluation(
    job: Job, found: Input, request: Request, inference: "Inference", scores: Mapping[str, float]
) -> None:
    """Shows texts only outside any model's folder, and leaves what a run wrote of its own."""
    output = job.config.output
    folder = job.config.require("output_dir")
    with _dispensable("The report"):
        has_model, run_name = _holds_model(folder), output.run_name
        is_plain = not has_model and run_name == OutputOptions().run_name
        name = _free_name(folder, *[REPORT] * is_plain, _other_report(output))
        prefix = run_name + _EVALUATED * has_model
        for stale in filter(None, (name, class_scores_name(prefix))):
            storage.remove(storage.join(folder, stale))
        shows_texts = not _is_within_a_model(folder)
        role = TEST if found.flag == "test_files" else VALIDATION
        data = HeldOut(role, found.source, request, inference.records)
        evaluation = _evaluation(job.task, Outcome(data, scores, inference.findings), shows_texts)
        lines = [] if job.source.on_hub else _lines_of(job.source.location)
        summary = Summary(
            job.source.location, job.task.name, [evaluation], lines=lines, shows_texts=shows_texts
        )
        _write_class_scores(folder, prefix, summary)
        from tpukit.runs.report import pages

        if name:
            _write_page(folder, name, pages.report(summary))
            note = "" if shows_texts else ", with no texts, as a model's folder gets shared"
            say(f"Report     {storage.join(folder, name)}{note}")


@contextlib.contextmanager
def _dispensable(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = error if isinstance(error, TpukitError) else repr(error)
        say(f"Warning    {what} was not written: {reason}")


def _evaluation(task: Task, outcome: Outcome, shows_texts: bool) -> Evaluation:
    held, findings = outcome.data, outcome.findings or Findings()
    worst = findings.worst
    rows, errors = held.rows(task, [mistake.index for mistake in worst]), []
    for mistake in worst:
        row = rows.get(mistake.index)
        place = f"{row.file}, row {row.number}" if row else f"example {mistake.index + 1}"
        truth, guess = (shows_texts and mistake.quoted) or (mistake.truth, mistake.guess)
        texts = row.texts if row and shows_texts else ()
        errors.append(Error(place, truth, guess, mistake.probability, texts))
    return Evaluation(
        Data(held.role, held.records.name, held.records.manifest, held.overlap),
        outcome.scores,
        findings.unit,
        findings.by_class(),
        findings.confusions,
        findings.wrong,
        errors,
    )


def _settings(job: Job, records: Records, history: History) -> dict[str, object]:
    maths, output = job.config.maths, job.config.output
    settings: dict[str, object] = {
        "Updates": f"{history.step:,}",
        "Epochs": f"{history.step / maths.steps_per_epoch(records.examples):.3g}",
        "Batch size": maths.batch_size,
        "Learning rate": f"{maths.learning_rate:g}",
        "Seed": maths.seed,
    }
    if rank := job.config.model.lora_rank:
        settings["LoRA rank"] = rank
    if history.best_step and output.load_best_model_at_end is not False:
        settings["Weights"] = f"from update {history.best_step:,}, the best by {output.best_metric}"
    return settings


def _lines_of(model: str) -> list[dict[str, Any]]:
    """The log of the run that made `model`, if it is still there."""
    with contextlib.suppress(TpukitError, ValueError):
        if run_files.has_finished(model):
            return list(
                map(json.loads, storage.read_bytes(storage.join(model, METRICS)).splitlines())
            )
    return []


def _holds_model(folder: str) -> bool:
    has_weights = any(storage.exists(storage.join(folder, name)) for name in _WEIGHTS)
    return has_weights or run_files.has_finished(folder) is not None


def _is_within_a_model(folder: str) -> bool:
    """Whoever uploads a folder uploads all that is below it."""
    path = storage.resolve(folder)
    while True:
        with contextlib.suppress(TpukitError):  # A parent that cannot be read is not the user's.
            if _holds_model(path):
                return True
        if (parent := posixpath.dirname(path)) in (path, "gs:"):
            return False
        path = parent


def _other_report(output: OutputOptions) -> str:
    return f"{output.run_name}_{REPORT}"


def _free_name(folder: str, *names: str) -> str | None:
    for name in names:
        if run_files.may_replace(path := storage.join(folder, name)):
            return name
        say(f"Kept       {path}, as tpukit did not write it, or it has been edited")
    return None


def _write_page(folder: str, name: str, text: str) -> None:
    storage.write_bytes(storage.join(folder, name), run_files.stamped(text))


def _write_class_scores(folder: str, run_name: str, summary: Summary) -> None:
    if scores := {each.data.role: each.classes for each in summary.evaluations if each.classes}:
        content = json.dumps(scores, indent=2) + "\n"
        storage.write_bytes(storage.join(folder, class_scores_name(run_name)), content.encode())

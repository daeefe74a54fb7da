"""The part of `tpukit train` that needs a framework: plan, build, resume, train and export."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tpukit import flagfile
from tpukit.console import count, say
from tpukit.data import cache
from tpukit.data.manifest import Records
from tpukit.devices.table import GIB
from tpukit.engines.base import Engine
from tpukit.errors import OutOfMemoryError, UsageError
from tpukit.hub import weights
from tpukit.hub.export import export, write_model
from tpukit.jobs.held_out import VALIDATION, HeldOut
from tpukit.jobs.job import Job
from tpukit.jobs.report import Outcome, of_run, replaceable
from tpukit.models.network import Network
from tpukit.planner import report
from tpukit.planner.search import MECHANICS, Candidate, Planner
from tpukit.runs.run_folder import Identity, RunFolder
from tpukit.runs.store import Checkpoint
from tpukit.training import out_of_memory
from tpukit.training.history import History
from tpukit.training.inference import Inference
from tpukit.training.loop import Loop
from tpukit.training.progress import describe_scores
from tpukit.training.updater import Updater

_GLANCE = 128  # training examples that show, without test data, if every answer is the same


def fit(
    job: Job,
    engine: Engine,
    records: Records,
    held_out: Sequence[HeldOut],
    folder: RunFolder,
    identity: Identity,
    resuming: bool,
    callbacks: Sequence[Any],
) -> dict[str, Any]:
    config, task = job.config, job.task
    planner = job.planner(records.manifest, engine.accelerator)
    plan = _choose(planner)
    _introduce(job, plan, identity.steps)

    checkpoint = next(folder.checkpoints.intact(), None) if resuming else None
    history = History(**checkpoint.notes) if checkpoint else History()
    if len(set(engine.from_each_process(history.step))) > 1:
        raise UsageError("The hosts found different checkpoints. They must share --output_dir.")
    if checkpoint:
        say(f"Resuming   from step {checkpoint.step:,}")

    with out_of_memory.explaining(lambda: report.nothing_fits(planner, planner.smallest())):
        updater = Updater(engine, task, records, planner, identity.steps)
        updater.start(plan, lambda: _load_state(job, updater, checkpoint))
    if engine.is_chief:
        folder.begin(identity, history.step, flagfile.write(config.to_flags()))

    def inference(data: Records) -> Inference:
        layout = job.planner(data.manifest, engine.accelerator).for_inference()
        return Inference(engine, updater.network, task, layout, data)

    validation = inference(held_out[0].records) if held_out else None
    notes = job.notes(records.manifest)
    _let_callbacks_save(job, updater.network, notes)
    per_epoch = config.maths.steps_per_epoch(records.examples)
    loop = Loop(
        config,
        updater,
        history,
        identity.steps,
        per_epoch,
        folder.checkpoints,
        validation,
        callbacks,
        sources=[records, *(each.records for each in held_out)],
        validates_each_epoch=any(each.role == VALIDATION for each in held_out),
    )
    with cache.unchanged(*loop.sources):
        scores = loop.run()
        outcomes = [Outcome(held_out[0], scores, validation.findings)] if validation else []
        for each in held_out[1:]:
            test = inference(each.records)
            outcomes.append(Outcome(each, test.evaluate(), test.findings))

    scores = _all_scores(outcomes)
    results = {"steps": history.step, "train_loss": history.lines[-1]["loss"], **scores}
    if engine.is_chief:
        for data, own, _ in outcomes:
            say(
                f"{'Validation' if data.role == VALIDATION else 'Scores':10} {describe_scores(own)}"
            )
        with folder.finishing(identity, results, scores, replaceable(config.output)) as staged:
            write_model(staged, updater.network, _tokenizer(job), task.head_config(), notes)
            of_run(job, staged, records, history, outcomes)
        say(f"Saved      {folder.path}")
    if validation is None and task.head.takes_labels:
        validation = inference(dataclasses.replace(records, limit=_GLANCE))
        validation.evaluate()
    if validation:
        validation.warn_if_constant()
    engine.from_each_process(0)  # a process that left early would take the others down
    return results


def _all_scores(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Those of the last set under their own names, and those of validation under its name."""
    scores = dict(outcomes[-1].scores) if outcomes else {}
    for data, own, _ in outcomes:
        if data.role == VALIDATION:
            scores.update({f"{VALIDATION}_{name}": score for name, score in own.items()})
    return scores


def _choose(planner: Planner) -> Candidate:
    """An estimate cannot prove that a job will fail, so the device gets the last word.

    A CPU does not say that it is out of memory: the system kills the job.
    """
    plan = planner.choose()
    if plan.fits:
        return plan
    if planner.device.kind != "cpu":
        say("The estimate is over the device's memory. Trying anyway.")
        return plan
    automatic = planner.freed(*MECHANICS).choose()
    if not automatic.fits:
        raise OutOfMemoryError(report.nothing_fits(planner, automatic))
    say(
        f"{report.describe_layout(plan).capitalize()} would take {plan.memory.needed / GIB:.1f} "
        "GiB, more than this machine has. The batch is split further, with the same result."
    )
    return automatic


def _introduce(job: Job, plan: Candidate, steps: int) -> None:
    model, layout = job.task.architecture, plan.layout
    trained = f", {model.trained_parameters / 1e6:.1f}M trained" if model.lora_rank else ""
    start = "its own head" if job.task.keep_head else "a new head"
    start = "random weights" if job.config.model.from_scratch else start
    say(f"Model      {job.source.location}: {model.parameters / 1e6:.1f}M parameters{trained}")
    say(f"Task       {job.task.describe()}; {start}")
    say(
        f"Training   {count(steps, 'update')} of {layout.batch_size} examples in {layout.precision}"
    )
    say(
        f"Split      per replica, {report.describe_layout(plan)}, "
        f"packing {'on' if layout.packing else 'off'}; about {plan.memory.estimate / GIB:.1f} GiB"
    )


def _tokenizer(job: Job) -> Any | None:
    return job.task.tokenizing.as_trained(by_word=job.task.label_form == "tags")


def _let_callbacks_save(job: Job, network: Network, notes: dict[str, Any]) -> None:
    def save_pretrained(folder: str, tokenizer: Any | None = None) -> None:
        export(folder, network, tokenizer or _tokenizer(job), job.task.head_config(), notes)

    network.save_pretrained = save_pretrained


def _load_state(job: Job, updater: Updater, checkpoint: Checkpoint | None) -> None:
    model = job.config.model
    if checkpoint is None or model.lora_rank:
        source = None if model.from_scratch else job.source
        weights.load(updater.network, source, job.task.keep_head, job.config.maths.seed)
    if checkpoint is None:
        updater.optimizer.reset()
    else:
        checkpoint.restore(updater.state())

"""`tpukit train`: the checks that need no device, then the data, then the run."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tpukit import storage
from tpukit.config import Config
from tpukit.console import count, say
from tpukit.data.duplicates import Overlap
from tpukit.data.manifest import Records, digest
from tpukit.data.preparing import Request
from tpukit.data.run_files import RUN_FILES
from tpukit.devices import backends
from tpukit.errors import BusyError, UsageError
from tpukit.hub import layouts, weights
from tpukit.jobs import device, report
from tpukit.jobs.held_out import INPUT_FLAGS, TEST, VALIDATION, HeldOut, find_inputs
from tpukit.jobs.job import Input, Job
from tpukit.jobs.own_inputs import protect_inputs
from tpukit.runs.run_folder import Identity, RunFolder, check_is_result

if TYPE_CHECKING:
    from tpukit.engines.base import Engine


def train(
    config: Config,
    train_data: Any = None,
    test_data: Any = None,
    callbacks: Sequence[Any] = (),
    validation_data: Any = None,
) -> dict[str, Any]:
    """Returns `steps`, `train_loss` and the scores on the test data, or else the validation data.

    The validation scores are also there as `validation_loss` and so on.
    """
    output_dir = config.require("output_dir")
    backends.settle(config.mechanics)  # before a reader can import Keras
    job = Job(config)
    _check_flags(job)
    train_input, to_score = find_inputs(job, train_data, validation_data, test_data)
    if (config.output.best_metric or config.output.eval_steps) and not to_score:
        raise UsageError(
            "Evaluating during training, or keeping a best model, needs --test_files, "
            "--validation_files or --validation_split."
        )
    protect_inputs(
        config, INPUT_FLAGS, "output_dir", [*RUN_FILES, *report.replaceable(config.output)]
    )
    RunFolder(output_dir, config.output)  # one that holds someone else's files is refused at once
    storage.check_writable(output_dir)
    report.refuse_texts_below(output_dir)
    if not config.model.from_scratch:
        layouts.files(job.source)  # a model that cannot be read fails before the data is prepared

    with device.connected(config) as engine, _holding(output_dir, engine), job.cache:
        job.cache.run = output_dir
        return _run(job, engine, train_input, to_score, callbacks)


@contextlib.contextmanager
def _holding(output_dir: str, engine: "Engine") -> Iterator[None]:
    """The first host holds the folder for them all, and if it cannot, they all stop."""
    refusal = BusyError(f"The first host could not take {output_dir}. Its message says why.")
    with contextlib.ExitStack() as held:
        with engine.failing_together(refusal):
            if engine.is_chief:
                held.enter_context(storage.sole_writer(output_dir, reentrant=False))
        yield


def _run(
    job: Job,
    engine: "Engine",
    train_input: Input,
    to_score: Mapping[str, Input],
    callbacks: Sequence[Any],
) -> dict[str, Any]:
    config = job.config
    folder = RunFolder(config.require("output_dir"), config.output)
    job.task.check_flags()
    records = job.records(train_input, Request(shuffled=True, labelled=True), engine.is_pod)
    job.task = job.task.settled(records.manifest)
    held_out = [_held_out(job, *each, folder, engine.is_pod) for each in to_score.items()]

    identity = _identity(job, records, held_out)
    resuming = folder.continues(identity)
    if resuming and (results := folder.results(identity)) is not None:
        say(f"This run has already finished, after {count(results['steps'], 'update')}.")
        return results
    job.task = job.task.having_studied(folder.studied if resuming else job.task.study(records))
    if resuming and (counted := folder.overlaps(identity)):
        pairs = zip(held_out, counted, strict=True)
        held_out = [dataclasses.replace(each, overlap=Overlap(**own)) for each, own in pairs]
    else:
        held_out = [each.compared_with(job.task, train_input.source, records) for each in held_out]
    overlaps = {each.role: each.overlap for each in held_out if each.overlap}
    for role, overlap in overlaps.items():
        say(f"Overlap    {overlap.describe(role)}")
    split = held_out[0].fingerprint if config.data.validation_split else None
    noted = {"overlaps": list(map(dataclasses.asdict, overlaps.values())), "split": split}
    identity = dataclasses.replace(identity, studied=job.task.studied, noted=noted)

    from tpukit.jobs import fit

    return fit.fit(job, engine, records, held_out, folder, identity, resuming, callbacks)


def _held_out(job: Job, role: str, found: Input, folder: RunFolder, on_pod: bool) -> HeldOut:
    request = Request(shuffled=False, labelled=True, limit=job.config.data.max_eval_samples)
    fingerprint = found.source.fingerprint() if found.source else None
    records = job.records(found, request, on_pod)
    if role == TEST and request.limit and folder.compared_on not in (None, records.manifest.digest):
        # A run that 0.1.0 began picks its best model by the first examples, and must go on so.
        from_start = dataclasses.replace(request, spread=False)
        first = job.records(found, from_start, on_pod)
        if first.manifest.digest == folder.compared_on:
            request, records = from_start, first
    job.task.targets(records.manifest)  # a label that does not match fails now, not after training
    return HeldOut(role, found.source, request, records, fingerprint)


def _check_flags(job: Job) -> None:
    output, model = job.config.output, job.source.location
    metrics = ("loss", *job.task_class.metric_names)
    if output.best_metric not in (None, *metrics):
        raise UsageError(
            f"--metric_for_best_model must be one of {', '.join(metrics)} for this task, "
            f"not {output.best_metric!r}."
        )
    if storage.resolve(model) == storage.resolve(output.output_dir or ""):
        raise UsageError("--output_dir is the folder of --model. Write the new model to another.")
    check_is_result(model)


def _identity(job: Job, records: Records, held_out: Sequence[HeldOut]) -> Identity:
    config, task, output = job.config, job.task, job.config.output
    maths = dataclasses.asdict(config.maths)
    del maths["num_train_epochs"], maths["max_steps"]  # a run may be made longer
    maths.update(
        dataclasses.asdict(config.task),
        task=task.name,
        model=job.source.location.rstrip("/"),
        revision=config.model.revision,
        from_scratch=config.model.from_scratch,
        ignore_mismatched_sizes=config.model.ignore_mismatched_sizes,
        lora_rank=config.model.lora_rank,
        config_overrides=config.model.config_overrides,
        model_content=digest(
            [task.spec.config, config.model.from_scratch or weights.fingerprint(job.source)]
        ),
        tokenizer=records.manifest.settings["tokenizer"],
        max_seq_length=records.manifest.settings["max_seq_length"],
        train_files=records.manifest.digest,
        validation_split=config.data.validation_split,
        metric_for_best_model=config.output.best_metric,
    )
    if held_out and config.output.best_metric:  # scores on other data would not be comparable
        maths[f"{held_out[0].role}_files"] = held_out[0].records.manifest.digest
    scored = [x for each in held_out for x in (each.records.manifest.digest, each.records.examples)]
    if held_out and held_out[0].role == VALIDATION:
        scored.append(VALIDATION)
    ending = {
        "test": digest(scored) if scored else None,
        "run_name": output.run_name,
        "load_best_model_at_end": output.load_best_model_at_end,
        "early_stopping_patience": output.early_stopping_patience,
    }
    return Identity(maths, config.maths.total_steps(records.examples), ending)

"""`tpukit evaluate` and `tpukit predict`: a trained model, run once over some data."""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tpukit import storage
from tpukit.config import Config, ModelOptions
from tpukit.console import say
from tpukit.data import cache
from tpukit.data.preparing import Request
from tpukit.devices import backends
from tpukit.errors import UsageError
from tpukit.hub import weights
from tpukit.jobs import device
from tpukit.jobs.job import Input, Job
from tpukit.jobs.overlap import protect_inputs
from tpukit.runs.results import scores_name, write_scores
from tpukit.runs.run_folder import check_is_result, read_record

if TYPE_CHECKING:
    from tpukit.training.inference import Inference


def evaluate(config: Config, data: Any = None) -> dict[str, float]:
    job = _trained_job(config)
    found = job.find("test_files", data, "validation")
    output = config.output
    if output.output_dir:
        protect_inputs(config, ["test_files"], "output_dir", [scores_name(output.run_name)])
        storage.check_writable(output.output_dir)
    with job.cache:
        request = Request(False, labelled=True, limit=config.data.max_eval_samples)
        inference = _load(job, found, request)
        with cache.unchanged(inference.records):
            scores = inference.evaluate()
    if output.output_dir and inference.step.engine.is_chief:
        write_scores(output.output_dir, output.run_name, scores)
    return scores


def predict(config: Config, data: Any = None) -> Iterator[dict[str, Any]]:
    """Yields an answer for each input, in order. Any `output_file` appears after the last one."""
    # Labels are not read, so a training flagfile's --label_column need not be there.
    config = dataclasses.replace(config, data=dataclasses.replace(config.data, label_column=None))
    job = _trained_job(config, predicting=True)
    found = job.find("input_files", data, "test")
    path = config.files.output_file
    if path is None:
        yield from _answers(job, found)
        return
    protect_inputs(config, ["input_files"], "output_file")
    with storage.writing(path) as temporary, open(temporary, "w", encoding="utf-8") as file:
        for answer in _answers(job, found):
            file.write(json.dumps(answer, ensure_ascii=False) + "\n")
            yield answer
    say(f"Saved      {path}")


def _answers(job: Job, found: Input) -> Iterator[dict[str, Any]]:
    with job.cache:
        answers = _load(job, found, Request(False, labelled=False)).predict()
        for place, answer in zip(job.places(found), answers, strict=True):
            yield {**place, **answer}


def _trained_job(config: Config, predicting: bool = False) -> Job:
    """A training flagfile names the model that its run began with, but means what that became."""
    backends.settle(config.mechanics)  # before a reader can import Keras
    asked, folder = config.model, config.output.output_dir
    location = config.require("model").rstrip("/")
    model = ModelOptions(asked.model, asked.revision, asked.tokenizer)
    run = read_record(folder) if folder and config.data.train_files else None
    if run and run["maths"]["model"] == location:
        if not run["finished"]:
            raise UsageError(
                f"The run in {folder} has not finished, so it has no model yet. To use the one "
                "that it began with, add --output_dir= to unset the folder."
            )
        say(f"Using the model that this run trained, in {folder}.")
        model = ModelOptions(folder)
    check_is_result(model.model or location)
    return Job(dataclasses.replace(config, model=model), trained=True, predicting=predicting)


def _load(job: Job, found: Input, request: Request) -> "Inference":
    task = job.task
    if not task.keep_head:
        raise UsageError(
            f"{job.source} has no trained head for the task {task.name}, so its answers would be "
            "random. Give the --output_dir of a finished `tpukit train` as --model, or for a "
            "pretrained language model, --task=mlm."
        )
    job.task = task = task.settled(None)
    engine = device.connect(job.config)
    from tpukit.models.network import Network
    from tpukit.training.inference import Inference

    records = job.records(found, request, engine.is_pod)
    layout = job.planner(records.manifest, engine.accelerator).for_inference()
    say(f"Task       {task.describe()}; in {layout.precision}")
    with engine.scope():
        network = Network(task.architecture, layout.precision)
    with engine.loading():
        weights.load(network, job.source, keep_head=True, seed=0)
    return Inference(engine, network, task, layout, records)

"""Finds and loads the trained model that `evaluate`, `predict`, `load` and `export` work with."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpukit.config import Config, ModelOptions
from tpukit.console import say
from tpukit.devices import backends
from tpukit.errors import UsageError
from tpukit.hub import weights
from tpukit.jobs.job import Job
from tpukit.runs.run_folder import check_is_result, read_record

if TYPE_CHECKING:
    from tpukit.models.network import Network

Scope = Callable[[], contextlib.AbstractContextManager[Any]]


def trained_job(config: Config, predicting: bool = False) -> Job:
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
    # Labels are not read, so a training flagfile's --label_column need not be there.
    data = dataclasses.replace(config.data, label_column=None) if predicting else config.data
    config = dataclasses.replace(config, model=model, data=data)
    return Job(config, trained=True, predicting=predicting)


def settle_task(job: Job) -> None:
    """Gives the job's task the model's own head. This loads the tokenizer."""
    if not job.task.keep_head:
        raise UsageError(
            f"{job.source} has no trained head for the task {job.task.name}, so its answers would "
            "be random. Give the --output_dir of a finished `tpukit train` as --model, or for a "
            "pretrained language model, --task=mlm."
        )
    job.task = job.task.settled(None)


def load_network(job: Job, precision: str, making: Scope, loading: Scope) -> "Network":
    """Its variables are made within one scope, and given their values within the other."""
    from tpukit.models.network import Network

    with making():
        network = Network(job.task.architecture, precision)
    with loading():
        weights.load(network, job.source, keep_head=True, seed=0)
    return network

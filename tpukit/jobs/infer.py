"""`tpukit evaluate` and `tpukit predict`: a trained model, run once over some data."""

import contextlib
import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from tpukit import storage
from tpukit.config import Config
from tpukit.console import say
from tpukit.data import cache
from tpukit.data.preparing import Request
from tpukit.errors import UsageError
from tpukit.hub import weights
from tpukit.jobs import answer_files, answers, device, held_out, report
from tpukit.jobs.answers import Answer
from tpukit.jobs.job import Input, Job
from tpukit.jobs.own_inputs import protect_inputs
from tpukit.jobs.trained import settle_task, trained_job
from tpukit.runs.results import write_scores

if TYPE_CHECKING:
    from tpukit.engines.base import Engine
    from tpukit.training.inference import Inference


def evaluate(config: Config, data: Any = None) -> dict[str, float]:
    job = trained_job(config)
    found = held_out.find_to_evaluate(job, data)
    output = config.output
    if output.output_dir:
        protect_inputs(config, held_out.INPUT_FLAGS, "output_dir", report.replaceable(output))
        storage.check_writable(output.output_dir)
    request = Request(False, labelled=True, limit=config.data.max_eval_samples)
    with started(job, found, request) as inference, cache.unchanged(inference.records):
        scores = inference.evaluate()
    if output.output_dir and inference.step.engine.is_chief:
        write_scores(output.output_dir, output.run_name, scores)
        report.of_evaluation(job, found, request, inference, scores)
    return scores


def predict(config: Config, data: Any = None) -> Iterator[Answer]:
    """Yields an answer for each input, in order. Any `output_file` appears after the last one."""
    job = trained_job(config, predicting=True)
    found = job.find("input_files", data, "test")
    path = config.files.output_file
    if path is None:
        return _answers(job, found)
    if config.files.keep_columns and answer_files.suffix_of(path) == ".npy":
        raise UsageError("A .npy file has no room for --keep_columns. Write .parquet instead.")
    protect_inputs(config, ["input_files"], "output_file")
    return answer_files.saving(path, _answers(job, found), lambda: device.is_chief(config))


def _answers(job: Job, found: Input) -> Iterator[Answer]:
    answers.check_flags(job.task)
    with started(job, found, Request(False, labelled=False)) as inference:
        decoded = answers.decoded(inference.task, inference.scored())
        for place, answer in zip(job.places(found), decoded, strict=True):
            yield answers.placed(place, answer)


@contextlib.contextmanager
def started(job: Job, found: Input, request: Request) -> Iterator["Inference"]:
    """The job's model on its devices, ready to run over the records of `found`."""
    settle_task(job)
    with job.cache, device.connected(job.config) as engine:
        yield _loaded(job, engine, found, request)


def _loaded(job: Job, engine: "Engine", found: Input, request: Request) -> "Inference":
    from tpukit.models.network import Network
    from tpukit.training.inference import Inference

    records = job.records(found, request, engine.is_pod)
    layout = job.planner(records.manifest, engine.accelerator).for_inference()
    say(f"Task       {job.task.describe()}; in {layout.precision}")
    # In 16 bits the matmuls are fast, and more is won by kernels that are compiled for few shapes.
    on_one_cpu = engine.accelerator.kind == "cpu" and layout.replicas == 1
    trimmed = engine.any_shape and on_one_cpu and layout.precision == "float32"
    layout = dataclasses.replace(layout, trimmed=trimmed)
    with engine.scope():
        network = Network(job.task.architecture, layout.precision)
    inference = Inference(engine, network, job.task, layout, records)
    with ThreadPoolExecutor(1) as beside, engine.loading():
        rehearsal = beside.submit(inference.rehearse)
        weights.load(network, job.source, keep_head=True, seed=0)
        rehearsal.result()
    return inference

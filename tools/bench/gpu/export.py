"""Writes the jobs of the GPU race, with the layouts that the planner picks for an H100.

python -m tools.bench.gpu.export DATA_FOLDER FOLDER [JOB ...]
"""

import argparse
import dataclasses
import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.gpu import jobs
from tools.bench.gpu.exported import Exported, starting_value
from tools.bench.xla_memory import unweighted_step
from tpukit.config import Config
from tpukit.data.preparing import Request
from tpukit.devices import startup, table
from tpukit.jobs.job import Job

UPDATES = 48
MOST_TOKENS = 700_000  # in all the updates of a job
_SIZES = ("layers", "hidden_size", "vocab_size")


def export(name: str, flags: dict[str, Any], data: Path, scratch: Path) -> Exported:
    startup.load_tensorflow()
    import tensorflow as tf

    from tpukit.data import pipeline
    from tpukit.engines.tensorflow import builder, feeding

    flags = {
        "model": "google-bert/bert-base-uncased",
        "from_scratch": "lora_rank" not in flags,
        **flags,
    }
    file, check, forced = flags.pop("file"), flags.pop("check", False), flags.pop("layout", {})
    file = scratch / file if (scratch / file).exists() else data / file
    job = Job(Config.from_options(train_files=str(file), cache_dir=str(scratch), **flags))
    with job.cache:
        records = job.records(job.find("train_files"), Request(shuffled=True, labelled=True))
    job.task = job.task.settled(records.manifest)
    planner = job.planner(records.manifest, table.lookup("h100"))
    # What reads an exported job knows one length of row.
    chosen = next(each for each in planner.candidates if each.fits and not each.layout.long)
    layout = dataclasses.replace(chosen.layout, **forced)

    feed = pipeline.Feed(records, layout, job.task.targets(records.manifest))
    whole, last = divmod(records.examples, layout.batch_size)
    number = min(UPDATES, MOST_TOKENS // round(planner.workload.mean_length * layout.batch_size))
    updates = feed.training(seed=0, first_step=0).unbatch().enumerate()
    updates = updates.filter(lambda step, _: step % (whole + bool(last)) < whole)
    _, batches = next(updates.batch(number).as_numpy_iterator())

    step = unweighted_step(job.task, layout, "gpu")
    size = feeding.group_size(updates.element_spec[1])
    group = {key: tf.constant(np.resize(x, (size, *x.shape[1:]))) for key, x in batches.items()}
    function = builder.grouped(step.update)
    traced = function.get_concrete_function(group, tf.constant(1))
    variables = {key: weight.value for key, weight in step.network.named_weights().items()}
    own = {**step.optimizer.state(), **step.optimizer.settings()}
    variables.update({key: variable.value for key, variable in own.items()})
    names = {id(variable.handle): key for key, variable in variables.items()}
    state = [names[id(handle)] for handle in traced.captured_inputs]
    facts: dict[str, Any] = {
        "state": [(key, list(variables[key].shape), variables[key].dtype.name) for key in state],
        "report": sorted(traced.structured_outputs),
        "group": size,
        "config": job.task.spec.config,
        "work": {
            "model": {key: getattr(job.task.spec, key) for key in _SIZES},
            "head": [job.task.name, job.task.head.outputs, job.config.model.lora_rank],
            "layout": vars(layout),
            "rows": batches["rows"].tolist(),
        },
    }
    program = function.experimental_get_compiler_ir(group, tf.constant(1))(stage="stablehlo")
    if check:
        for each in facts["state"]:
            variables[each[0]].assign(starting_value(*each))
        facts["first"] = {key: float(x) for key, x in function(group, tf.constant(1)).items()}
    print(f"{name}: {planner.workload.mean_length:.0f} tokens on average; {layout}", flush=True)
    return Exported(name, program, batches, facts)


def write(name: str, flags: dict[str, Any], data: Path, scratch: Path, folder: Path) -> None:
    export(name, flags, data, scratch).write(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/, mrpc/, sick/, banking77/, wikitext2/")
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", help=f"the race by default; {', '.join(jobs.JOBS)}")
    options = parser.parse_args()
    # TensorFlow never frees a compiled function's variables, so each job has a process.
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with pool, tempfile.TemporaryDirectory() as scratch:
        jobs.write_articles(options.data / "wikitext2" / "test.txt", Path(scratch))
        for name in options.jobs or [*jobs.CHECKS, *jobs.RACE, *jobs.UNTUNED, *jobs.WITHOUT_PEER]:
            pool.apply(write, (name, jobs.JOBS[name], options.data, Path(scratch), options.folder))


if __name__ == "__main__":
    main()

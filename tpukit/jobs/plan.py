"""`tpukit plan`: whether a job fits and how it would run, from the model's config alone."""

import dataclasses
import math
from collections import Counter
from typing import Any

from tpukit.config import RECOMPUTE_POLICIES, Config
from tpukit.data.chunk import SEARCH_FORMS
from tpukit.data.manifest import Manifest
from tpukit.data.preparing import text_lengths
from tpukit.data.shards import SHARD_BYTES, SHUFFLE_SHARDS
from tpukit.devices import backends, host, table
from tpukit.devices.table import GIB, Accelerator
from tpukit.errors import UsageError
from tpukit.jobs.job import Input, Job
from tpukit.planner import report
from tpukit.planner.search import MECHANICS, Candidate, Planner
from tpukit.tasks import Task

SAMPLE_TOKENS = 1_000_000
_PROCESS_GIB = 1.5  # Python, TensorFlow, the tokenizer and the compiler


@dataclasses.dataclass
class Sample:
    """The lengths of the training data, or of its start."""

    lengths: Counter[int] = dataclasses.field(default_factory=Counter)
    positions: Counter[int] = dataclasses.field(default_factory=Counter)
    truncated: int = 0
    complete: bool = False
    examples: int = 0


def plan(config: Config, train_data: Any = None) -> dict[str, Any]:
    job = Job(config)
    has_data = train_data is not None or config.data.train_files is not None
    sample = _sample(job, job.find("train_files", train_data)) if has_data else None
    task, planner = planner_for(job, sample)
    chosen = planner.choose()
    candidates = planner.freed(*MECHANICS).candidates
    fastest = candidates[0]
    examples = config.plan.num_examples
    if sample and sample.complete and not examples:
        examples = sample.examples

    device, layout = planner.device, chosen.layout
    steps = config.maths.total_steps(examples) if examples else config.maths.max_steps
    seconds = chosen.work.seconds
    state = 3 * 4 * planner.model.trained_parameters  # copied to the host for each checkpoint
    shuffle = 4 * SHUFFLE_SHARDS * SHARD_BYTES  # two groups of shards, as strings and as tensors
    result = {
        **_describe(chosen, fastest),
        "model": job.source.location,
        "parameters": planner.model.parameters,
        "task": task.name,
        "accelerator": device.name,
        "available_gib": round(device.memory_gib, 2),
        "replicas": device.replicas,
        "batch_size": config.maths.batch_size,
        "max_seq_length": task.window_length,
        "row_length": layout.row_length,
        "long_rows": layout.long and report.describe_long(layout.long),
        "precision": layout.precision,
        "packing": layout.packing,
        "memory_gib": {
            name: round(size / GIB, 3)
            for name, size in {**vars(chosen.memory), "headroom": chosen.memory.headroom}.items()
        },
        "alternatives": [_describe(each, fastest) for each in _alternatives(candidates, chosen)],
        "host_gib": round(_PROCESS_GIB + (state + shuffle) / GIB, 1),
        "examples": examples,
        "updates": steps,
        "seconds_per_update": seconds if device.known_speed else None,
        "seconds": seconds * steps if device.known_speed and steps else None,
        "data": _describe_data(sample, task, planner, chosen) if sample else None,
    }
    if not chosen.fits:
        nearest = _nearest_fit(planner)
        result["nearest_fit"] = _describe(nearest, fastest) if nearest.fits else None
        result["advice"] = None if nearest.fits else report.nothing_fits(planner, nearest)
    return result


def planner_for(job: Job, sample: Sample | None = None) -> tuple[Task, Planner]:
    """Without a sample, every example is taken to be as long as it may be."""
    config = job.config
    sized_by_tokenizer = config.model.from_scratch and config.model.tokenizer
    task = job.task if sample or sized_by_tokenizer else job.task_with(None)
    task = task.settled(None)
    longest = task.window_length
    if sample is None:
        workload = task.full_workload()
    else:  # the rest of the data may hold an example of any length
        lengths = sample.lengths if sample.complete else {longest: 0, **sample.lengths}
        workload = task.workload(lengths, sample.positions)
    batch_size = config.maths.batch_size
    if sample and sample.complete and not config.plan.num_examples:
        batch_size = min(batch_size, sample.examples)
    device = _device(config)
    device = backends.driving(backends.choose(config.mechanics, device.kind), device)
    return task, Planner(task.architecture, workload, device, batch_size, config.mechanics)


def _device(config: Config) -> Accelerator:
    name, memory = config.plan.accelerator, config.plan.device_memory_gib
    if name is None and memory is None:
        raise UsageError(
            "Name the device with --accelerator (v3-8, v5e-8, a100-40, t4, rtx2060x2, cpu, ...), "
            "or give its --device_memory_gib."
        )
    if name == "cpu":
        here = host.cpu()
        return dataclasses.replace(here, memory_gib=memory or here.memory_gib)
    return table.lookup(name or "gpu", memory)


def _sample(job: Job, found: Input) -> Sample:
    if found.source is None:
        manifest = Manifest.read(found.folder or "")
        truncated = manifest.counts.get("truncated", 0)
        histograms = Counter(manifest.lengths), Counter(manifest.positions)
        return Sample(*histograms, truncated, True, manifest.examples)

    sample = Sample()
    counts: Counter[str] = Counter()
    chunks = found.source.chunks()
    if found.columns.form not in SEARCH_FORMS:  # there, labels decide what an example is
        chunks = (dataclasses.replace(chunk, labels=None) for chunk in chunks)
    for examples in job.task.encode(chunks, None, counts):
        sample.examples += len(examples["input_ids"])
        sample.lengths.update(text_lengths(examples))
        sample.positions.update(map(len, examples.get("positions", ())))
        if sum(map(math.prod, sample.lengths.items())) > SAMPLE_TOKENS:
            break
    else:
        sample.complete = True
    if not sample.lengths:
        raise UsageError(f"{found.source.name} holds no examples.")
    sample.truncated = counts["truncated"]
    return sample


def _describe(candidate: Candidate, fastest: Candidate) -> dict[str, Any]:
    layout = candidate.layout
    return {
        "fits": candidate.fits,
        "needed_gib": round(candidate.memory.needed / GIB, 2),
        "micro_batch_size": layout.micro_batch_size,
        "spill_rows": layout.spill_rows,
        "accumulation_steps": layout.max_passes,
        "mean_passes": round(candidate.work.passes, 2),
        "recompute": layout.recompute,
        "shard_optimizer": layout.sharded,
        "precision": layout.precision,
        "relative_flops": round(candidate.work.flops / fastest.work.flops, 3),
        "relative_time": round(candidate.work.seconds / fastest.work.seconds, 3),
    }


def _alternatives(candidates: list[Candidate], chosen: Candidate) -> list[Candidate]:
    """The best of each recompute policy, the whole batch in one pass, and the least memory."""
    groups = [
        *(
            [c for c in candidates if c.fits and c.layout.recompute == p]
            for p in RECOMPUTE_POLICIES
        ),
        [c for c in candidates if c.layout.max_passes == 1 and c.layout.recompute == "none"],
        sorted(candidates, key=lambda candidate: candidate.memory.needed),
    ]
    picked = {group[0].layout: group[0] for group in groups if group}
    return [candidate for layout, candidate in picked.items() if layout != chosen.layout]


def _nearest_fit(planner: Planner) -> Candidate:
    """Gives up as few of the user's settings as it can."""
    flags = (*MECHANICS, "precision")
    choices = [planner.freed(*flags[:number]).choose() for number in range(1, len(flags) + 1)]
    return next((choice for choice in choices if choice.fits), choices[-1])


def _describe_data(
    sample: Sample, task: Task, planner: Planner, chosen: Candidate
) -> dict[str, Any]:
    layout, packed, examples = chosen.layout, chosen.work, sample.lengths.total()
    longer = {
        limit: sum(n for length, n in sample.lengths.items() if length > limit) / examples
        for limit in (64, 128, 256, 384, 512, 2048)
        if limit < max(sample.lengths)
    }
    unpacked = math.ceil(layout.batch_size * planner.workload.mean_texts / layout.replicas)
    return {
        "sampled_examples": sample.examples,
        "complete": sample.complete,
        "mean_length": round(planner.workload.mean_length, 1),
        "longest": max(sample.lengths),
        "truncated_share": sample.truncated / examples,
        "share_longer_than": longer,
        "reads_whole": task.reads_whole,
        "packing_gain": round(unpacked / packed.rows, 2),
    }

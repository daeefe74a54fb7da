"""`tpukit mine`: hard negatives for pairs of a query and its positive."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from tpukit.config import Config
from tpukit.console import count, say
from tpukit.data.preparing import Request, usable_chunks
from tpukit.errors import UsageError
from tpukit.jobs import answer_files, device, infer
from tpukit.jobs.answers import Answer
from tpukit.jobs.job import Input, Job
from tpukit.jobs.own_inputs import protect_inputs
from tpukit.jobs.trained import trained_job
from tpukit.models.heads import Reranker
from tpukit.tasks.embedding import Embedding, kind_of
from tpukit.tasks.several_texts import Example, key

_REQUEST = Request(shuffled=False, labelled=True)


def mine(config: Config, data: Any = None) -> Iterator[Answer]:
    """Yields each pair with its negatives, the hardest first, and then any that it had."""
    task = dataclasses.replace(config.task, task="embedding")
    job = trained_job(dataclasses.replace(config, task=task, given=config.given | {"task"}))
    if Reranker.is_in(job.task.spec):
        raise UsageError(f"{job.source} scores pairs. Mining needs an embedding model.")
    found, path = job.find("input_files", data), config.files.output_file
    if path is None:
        return _rows(job, found)
    protect_inputs(config, ["input_files", "corpus_files"], "output_file")
    return answer_files.saving(path, _rows(job, found), lambda: device.is_chief(config))


def _rows(job: Job, found: Input) -> Iterator[Answer]:
    if found.source is None:
        raise UsageError(f"{found.folder} holds no text. Give the files that it was prepared from.")
    source, task, asked = found.source, job.task, job.config.files
    assert isinstance(task, Embedding)

    def examples(task: Embedding) -> Iterator[Example]:
        return task.examples(usable_chunks(source, task, _REQUEST)[0])

    with infer.started(job, found, _REQUEST) as inference:
        manifest = inference.records.manifest
        if kind_of(manifest) != "pairs":
            raise UsageError(
                f"{source.name} has {kind_of(manifest)} in {manifest.columns['label']!r}. Mining "
                "takes queries and their positives, so keep the pairs that match, without labels."
            )
        collection = task.collection(inference.scored(), manifest)
        hardest = collection.hardest(asked.num_negatives, asked.margin)

    wanted = set(itertools.chain(*hardest))
    everything = examples(dataclasses.replace(task, corpus=found.corpus))
    texts = (text.written for example in everything for text in example.texts)
    written = {own: text for text in texts if (own := key(text)) in wanted}
    places: dict[int, int] = {}
    width = asked.num_negatives + max(manifest.positions) - 2
    for example in examples(task):
        query, positive, *given = (text.written for text in example.texts)
        mined = [written[each] for each in hardest[places.setdefault(key(query), len(places))]]
        names = (f"negative_{number + 1}" for number in range(width))
        negatives = itertools.zip_longest(names, dict.fromkeys(mined + given))
        yield {"query": query, "positive": positive, **dict(negatives)}
    short = sum(len(each) < asked.num_negatives for each in hardest)
    say(
        f"Mined      {count(sum(map(len, hardest)), 'negative')} for "
        f"{count(len(hardest), 'query', 'queries')}"
        + f"; {short:,} have too few, as no more documents lie below the margin"
        * bool(short)
    )

"""Runs a model over records once, and gives each record's outputs back in order."""

import functools
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from tpukit.console import say
from tpukit.data import pipeline
from tpukit.data.manifest import Records
from tpukit.engines.base import Engine
from tpukit.errors import DivergedError
from tpukit.models.network import Network
from tpukit.planner.layout import Layout
from tpukit.tasks.base import Scored, Task
from tpukit.tasks.findings import Findings
from tpukit.training import out_of_memory
from tpukit.training.sorted_passes import SortedPasses
from tpukit.training.step import InferenceStep

_LONGEST_PAIRED = 512  # tokens in a row; a longer one's attention takes too much memory to double


class Inference:
    def __init__(
        self, engine: Engine, network: Network, task: Task, layout: Layout, records: Records
    ) -> None:
        self.step = InferenceStep(engine, network, layout, task.output)
        self.task, self.records = task, records
        self.sole_answer: Any = None  # of the last evaluation; see `Task.metrics`
        self.findings: Findings | None = None  # the same
        feed = pipeline.Feed(records, layout, task.targets(records.manifest))
        self.passes = {
            tier: SortedPasses(feed, tier)
            if layout.trimmed
            else engine.feed(functools.partial(feed.inference, tier))
            for tier in layout.tiers
        }

    def rehearse(self) -> None:
        """Makes the program, where a tiny pass is enough for that. The weights may be loading."""
        if isinstance(passes := self.passes[""], SortedPasses):
            self.step.run(passes.sample())

    def evaluate(self, between_passes: Callable[[], None] = lambda: None) -> dict[str, float]:
        task, totals = self.task, np.zeros(2)
        metrics = task.metrics(self._scored(totals, between_passes), self.records.manifest)
        self.sole_answer = metrics.pop("sole_answer", None)
        self.findings = metrics.pop("findings", None)
        loss = float(totals[0] / totals[1]) if totals[1] else 0.0
        return {
            "examples": metrics.pop("examples"),
            "loss": loss,
            **metrics,
            **task.from_loss(loss),
        }

    def warn_if_constant(self) -> None:
        """Says so if the last evaluation got one answer for examples whose labels differ."""
        if self.sole_answer:
            say(
                f"Warning    The model predicts {self.sole_answer} for everything in "
                f"{self.records.name}. Train it for longer, or with another --learning_rate."
            )

    def scored(self) -> Scored:
        return self._scored(np.zeros(2), lambda: None)

    def _scored(self, totals: np.ndarray, between_passes: Callable[[], None]) -> Scored:
        return zip(self.records, self._outputs(totals, between_passes), strict=True)

    def _outputs(
        self, totals: np.ndarray, between_passes: Callable[[], None]
    ) -> Iterator[np.ndarray]:
        """Packing reorders the examples of a window, so each window is collected and sorted."""

        def run(packed: Any) -> dict[str, np.ndarray]:
            between_passes()
            with out_of_memory.explaining(self._too_large):
                return self.step.run(packed)

        def results(tier: str, layout: Layout) -> Iterator[dict[str, np.ndarray]]:
            in_pairs = self.step.layout.trimmed and layout.row_length <= _LONGEST_PAIRED
            return (_two_at_a_time if in_pairs else map)(run, self.passes[tier])

        tiers = itertools.starmap(results, self.step.layout.tiers.items())
        for first, found in itertools.groupby(heapq.merge(*tiers, key=_first), _first):
            window = []
            for result in found:
                totals += result["totals"].sum(axis=0)
                used = result["slot_examples"] > 0
                window.append(
                    [result[x][used] for x in ("slot_owners", "slot_examples", "outputs")]
                )
            yield from self._in_order(window, first)

    def _too_large(self) -> str:
        tiers = self.step.layout.tiers.values()
        sizes = " and ".join(f"{x.micro_batch_size} x {x.row_length}" for x in tiers)
        return (
            f"The device ran out of memory on {self.records.name}, with passes of {sizes} tokens. "
            "Give a smaller --micro_batch_size or, for a pass of one row, --max_seq_length."
        )

    def _in_order(self, window: list[list[np.ndarray]], first: int) -> list[np.ndarray]:
        examples, texts, outputs = map(np.concatenate, zip(*window, strict=True))
        check_finite(outputs, self.records.name)
        order = np.lexsort((texts, examples))
        size = min(self.step.layout.batch_size, self.records.examples - first)
        ends = np.searchsorted(examples[order], np.arange(1, size), side="right")
        return np.split(outputs[order], ends)


def _first(result: dict[str, np.ndarray]) -> int:
    return int(result["first"][0])


def _two_at_a_time(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, but one pass takes up the cores that the other, or the caller, leaves idle."""
    with ThreadPoolExecutor(2) as pool:
        running: deque[Future[Any]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2:
                yield running.popleft().result()
        yield from (each.result() for each in running)


def check_finite(outputs: np.ndarray, input_name: str) -> None:
    if not np.isfinite(outputs).all():
        raise DivergedError(
            f"The model's outputs on {input_name} are not finite. Its weights are damaged, or too "
            "large for this precision: try --precision=float32."
        )

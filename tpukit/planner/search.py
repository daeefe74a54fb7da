"""Chooses whatever is `auto`: of the layouts that fit, the one with the least modelled time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tpukit.config import RECOMPUTE_POLICIES, Mechanics
from tpukit.devices.table import GIB, Accelerator
from tpukit.errors import UsageError
from tpukit.models.architecture import Architecture
from tpukit.planner import memory, speed
from tpukit.planner.layout import Layout, round_up
from tpukit.planner.workload import Workload

MECHANICS = ("micro_batch_size", "recompute", "shard_optimizer")  # given up if they do not fit

# A CPU trains no faster on a larger pass, whose memory is taken from other programs. Twice as much
# is allowed if it makes a single pass, which needs no gradient sums.
_CPU_PASS_TOKENS = 2048
# A second size of pass doubles the time to compile, so it has to be this much faster on average,
_SECOND_SIZE_HANDICAP = 1.1
_WORST_SPILL = 1.2  # unless an update with a row too many would be this much slower without it.
_SHORT_ROWS = (128, 256, 512, 1024, 2048, 4096)  # that may take all but the longest texts
_SECOND_LENGTH_HANDICAP = 1.15  # it is one more pass to compile too
_PASS_TOKENS = 65536  # a larger pass would fill the device to save a percent or two
_EVEN_PASSES = (*range(1, 9), 10, 12, 16, 24, 32, 48, 64, 128, 256)
_INFERENCE_PASS_TOKENS = 4096
_CPU_INFERENCE_PASS_TOKENS = 1024  # larger buffers are mapped afresh each time, which is slower
_BRIEF_STATES = 2**28  # tokens x width x layers, on which fused kernels win back their compiling
_INFERENCE_WINDOW = 4096  # texts that are packed together, on average
_LARGEST_WINDOW = 8 * _INFERENCE_WINDOW  # and if the examples with the most follow each other


@dataclasses.dataclass(frozen=True)
class Candidate:
    layout: Layout
    memory: memory.Memory
    work: speed.Work
    fits: bool


@dataclasses.dataclass(frozen=True)
class Planner:
    model: Architecture
    workload: Workload
    device: Accelerator
    batch_size: int
    mechanics: Mechanics

    def choose(self) -> Candidate:
        """The fastest candidate that fits or, if none does, the smallest."""
        return next((each for each in self.candidates if each.fits), None) or self.smallest()

    def smallest(self) -> Candidate:
        return min(self.candidates, key=lambda candidate: candidate.memory.needed)

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """Every layout that the flags allow, fastest first. Equal times go to the fewest passes."""
        return sorted(map(self.assess, self._layouts()), key=_rank)

    def assess(self, layout: Layout) -> Candidate:
        estimate = memory.estimate(self.model, layout, self.device)
        fits = estimate.needed <= self.device.memory_gib * GIB
        return Candidate(layout, estimate, self._work(layout), fits)

    def freed(self, *flags: str) -> "Planner":
        """The same job with these mechanics back on `auto`."""
        mechanics = dataclasses.replace(self.mechanics, **dict.fromkeys(flags, "auto"))  # type: ignore[arg-type]
        same = mechanics == self.mechanics
        return self if same else dataclasses.replace(self, mechanics=mechanics)

    def step_down(self, failed: Candidate, excess: float | None) -> Candidate | None:
        """What to try after `failed` ran out of memory, by `excess` bytes if the device said."""
        freed = self.freed(*MECHANICS).candidates
        smaller = [c for c in freed if c.memory.needed < failed.memory.needed]
        limit = failed.memory.needed - max(excess or 0, failed.memory.activations / 3)
        smallest = min(smaller, key=lambda candidate: candidate.memory.needed, default=None)
        return next((c for c in smaller if c.memory.needed <= limit), smallest)

    def for_inference(self) -> Layout:
        """A forward pass stores nothing, so a few thousand tokens fit wherever the weights do."""
        texts = sum(self.workload.lengths.values())
        examples = math.ceil(min(_INFERENCE_WINDOW, texts) / self.workload.mean_texts)
        while self.workload.most_texts(examples) > _LARGEST_WINDOW and examples > 1:
            examples //= 2
        window = dataclasses.replace(self, batch_size=examples)
        shapes = *window._shapes(self.workload), *window._shapes_of_two_lengths()
        base = min(shapes, key=lambda shape: self._work(shape).flops * _handicap(shape))
        size = _CPU_INFERENCE_PASS_TOKENS if self.device.kind == "cpu" else _INFERENCE_PASS_TOKENS
        if self.mechanics.micro_batch_size != "auto":
            size = self.mechanics.micro_batch_size * base.row_length

        def sized(tier: Layout) -> Layout:
            rows = min(max(1, size // tier.row_length), tier.max_rows)
            return dataclasses.replace(tier, micro_batch_size=rows)

        spec, tokens = self.model.spec, texts * self.workload.mean_length
        brief = tokens * spec.hidden_size * spec.layers < _BRIEF_STATES
        return dataclasses.replace(sized(base), brief=brief, long=base.long and sized(base.long))

    @property
    def precision(self) -> str:
        asked = self.mechanics.precision
        if asked == "float16" and self.device.kind == "tpu":
            raise UsageError("A TPU does not compute in float16. Use --precision=bfloat16.")
        return self.device.precision if asked == "auto" else asked

    def _shapes(self, workload: Workload) -> Iterator[Layout]:
        """One-row layouts, with each length and number of slots that is worth trying."""
        longest, kind = workload.longest, self.device.kind
        lengths = {round_up(longest, 128 if kind == "tpu" else 8)}
        if kind == "gpu" and self.mechanics.packing and longest <= 256:  # longer rows pack tighter
            lengths |= {round_up(longest, 64), round_up(longest, 64) + 64}
        # TensorFlow's GPUs exchange nothing within a program, and no pass outlives its program.
        may_hold = kind != "gpu" or self.device.replicas == 1 or self.device.always_compiled
        for length in sorted(lengths):
            for slots in sorted(self._slots(length, workload)):
                yield Layout(
                    *(self.batch_size, self.device.replicas, length, slots),
                    micro_batch_size=1,
                    precision=self.precision,
                    packing=self.mechanics.packing,
                    extra_texts=self.workload.room_for(self.batch_size) - self.batch_size,
                    may_hold=may_hold,
                )

    def _shapes_of_two_lengths(self) -> Iterator[Layout]:
        """Those in which the longest texts have rows of their own."""
        workload, total = self.workload, sum(self.workload.lengths.values())
        limits = {
            workload.longer_than(n): n for n in _SHORT_ROWS[::-1] if 2 * n <= workload.longest
        }
        for longer, limit in limits.items():
            if longer == total or not self.mechanics.packing:
                continue
            short, long = workload.split_at(limit)
            most = workload.most_longer_than(limit, self.batch_size)
            own = dataclasses.replace(self, workload=long)
            tier = min(own._shapes(long), key=lambda shape: own._work(shape).flops)
            tier = dataclasses.replace(tier, most_texts=most, may_hold=False)
            for shape in self._shapes(short):
                if shape.row_length <= limit:
                    yield dataclasses.replace(shape, long=tier)

    def _slots(self, length: int, workload: Workload) -> set[int]:
        if self.model.head.reads == "all":
            return {length}
        typical = length / workload.mean_length * workload.scored(workload.mean_length)
        factors = (1, 1.15, 1.4, 2, 3) if self.mechanics.packing else (0,)
        wanted = {max(math.ceil(typical * factor), workload.most_scored) for factor in factors}
        tile = 4 if self.device.kind == "cpu" else 8
        return {min(n if n <= 4 else round_up(n, tile), length) for n in wanted}

    def _layouts(self) -> Iterator[Layout]:
        asked = self.mechanics.recompute
        policies = RECOMPUTE_POLICIES if asked == "auto" else [asked]
        two_lengths = sorted(self._shapes_of_two_lengths(), key=self._rough_seconds)[:1]
        for shape in (*self._shapes(self.workload), *two_lengths):
            for size in sorted(self._sizes(shape)):
                layouts = self._with_spills(dataclasses.replace(shape, micro_batch_size=size))
                for layout, policy, sharded in itertools.product(layouts, policies, self._sharding):
                    chosen = dataclasses.replace(layout, recompute=policy, sharded=sharded)
                    yield from self._with_long_passes(chosen, policies)

    def _rough_seconds(self, shape: Layout) -> float:
        usual = int(np.median(self.workload.replica_rows(shape)))
        return self._work(dataclasses.replace(shape, micro_batch_size=usual)).seconds

    def _with_long_passes(self, layout: Layout, policies: Sequence[str]) -> list[Layout]:
        """A long pass has no more tokens than the others, or one row. It may recompute more."""
        if layout.long is None:
            return [layout]
        rows, odds = self.workload.long_rows(layout)
        alike = layout.micro_batch_size * layout.row_length // layout.long.row_length
        size = max(1, min(alike, int(rows @ odds)))
        long = dataclasses.replace(layout.long, micro_batch_size=size, sharded=layout.sharded)
        return [
            dataclasses.replace(layout, long=dataclasses.replace(long, recompute=policy))
            for policy in policies[policies.index(layout.recompute) :]
        ]

    @property
    def _sharding(self) -> list[bool]:
        asked = self.mechanics.shard_optimizer
        if not self.device.shards or self.device.replicas == 1:
            return [False]
        return [False, True] if asked == "auto" else [asked == "true"]

    def _sizes(self, shape: Layout) -> set[int]:
        """Small passes, and those that divide a usual, a large or the largest update evenly."""
        asked, most = self.mechanics.micro_batch_size, shape.max_rows
        if asked != "auto":
            return {min(asked, most)}
        whole = set()
        if self.model.head.batch_loss:  # a single pass saves a second run forwards, at any size
            whole = {most, int(self.workload.replica_rows(shape)[-1])}
        if self.device.kind == "cpu" and most * shape.row_length > 2 * _CPU_PASS_TOKENS:
            most = min(most, max(1, _CPU_PASS_TOKENS // shape.row_length))
        if self.device.op_by_op:
            updates = {most}
        else:
            rows = self.workload.replica_rows(shape)
            updates = {most, *np.quantile(rows, (0.5, 0.8, 0.9, 0.96, 1), method="higher")}
        even = {math.ceil(rows / passes) for rows in updates for passes in _EVEN_PASSES}
        sizes = {*range(1, min(most, 8) + 1), *even}
        return {min(size, most, max(1, _PASS_TOKENS // shape.row_length)) for size in sizes} | whole

    def _with_spills(self, layout: Layout) -> list[Layout]:
        """`layout` with small passes for the rows over a usual update's, and perhaps without."""
        rows, size = self.workload.replica_rows(layout), layout.micro_batch_size
        usual, large = int(rows[len(rows) // 2]), int(rows[-1])
        conceivable = min(layout.unpacked_rows, 2 * large - usual + 1)
        found = []
        for passes in sorted({max(usual // size, 1), math.ceil(usual / size)}):
            small = max(large - passes * size, math.ceil(size / 16))
            # Only a lone first pass can be held.
            if passes == 1 and layout.may_hold and self.model.head.batch_loss:
                helps = size < layout.unpacked_rows
                small = small if small <= size else math.ceil(size / 4)  # for a rare, huge example
            else:
                helps = not self.device.op_by_op and passes * size < conceivable and small < size
            if helps:
                found.append(dataclasses.replace(layout, full_passes=passes, spill_rows=small))

        def is_needed(spilling: Layout) -> bool:
            one_over = np.array([spilling.stages[0].end + 1])
            without, with_it = (
                speed.seconds(speed.parts(self.model, x, self.device, *speed.computed(x, one_over)))
                for x in (layout, spilling)
            )
            return without > _WORST_SPILL * with_it

        return (
            found if not self.device.op_by_op and any(map(is_needed, found)) else [layout, *found]
        )

    def _work(self, layout: Layout) -> speed.Work:
        return speed.work(self.model, layout, self.workload, self.device)


def _rank(candidate: Candidate) -> tuple[float, int]:
    seconds = candidate.work.seconds * _handicap(candidate.layout)
    return float(f"{seconds:.4g}"), candidate.layout.max_passes


def _handicap(layout: Layout) -> float:
    for_spill = _SECOND_SIZE_HANDICAP if layout.spill_rows else 1
    return for_spill * (_SECOND_LENGTH_HANDICAP if layout.long else 1)

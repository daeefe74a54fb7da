"""Chooses whatever is `auto`: of the layouts that fit, the one with the least modelled time."""

import dataclasses
import math
from collections.abc import Iterator

from tpukit.config import RECOMPUTE_POLICIES, Mechanics
from tpukit.devices.table import GIB, Accelerator
from tpukit.errors import UsageError
from tpukit.models.spec import SPAN, Architecture
from tpukit.planner import memory, speed
from tpukit.planner.layout import Layout, round_up
from tpukit.planner.workload import Workload

# A CPU trains no faster on a larger pass, whose memory is taken from other programs. Twice as much
# is allowed if it makes a single pass, which needs no gradient sums.
_CPU_PASS_TOKENS = 2048
_INFERENCE_PASS_TOKENS = 4096
_INFERENCE_WINDOW = 4096  # examples that are packed together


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
        return next((each for each in self.candidates() if each.fits), None) or self.smallest()

    def smallest(self) -> Candidate:
        return min(self.candidates(), key=lambda candidate: candidate.memory.needed)

    def candidates(self) -> list[Candidate]:
        """Every layout that the flags allow, fastest first. Equal times go to the fewest passes."""
        found = map(self.assess, self._layouts())
        return sorted(found, key=lambda c: (float(f"{c.work.seconds:.4g}"), c.layout.max_passes))

    def assess(self, layout: Layout) -> Candidate:
        estimate = memory.estimate(self.model, layout, tiled=self.device.kind == "tpu")
        work = speed.work(self.model, layout, self.workload, self.device)
        return Candidate(layout, estimate, work, estimate.needed <= self.device.memory_gib * GIB)

    def freed(self, *flags: str) -> "Planner":
        """The same job with these mechanics back on `auto`."""
        mechanics = dataclasses.replace(self.mechanics, **dict.fromkeys(flags, "auto"))  # type: ignore[arg-type]
        return dataclasses.replace(self, mechanics=mechanics)

    def step_down(self, failed: Candidate, excess: float | None) -> Candidate | None:
        """What to try after `failed` ran out of memory, by `excess` bytes if the device said."""
        freed = self.freed("micro_batch_size", "recompute").candidates()
        smaller = [c for c in freed if c.memory.needed < failed.memory.needed]
        limit = failed.memory.needed - max(excess or 0, failed.memory.activations / 3)
        smallest = min(smaller, key=lambda candidate: candidate.memory.needed, default=None)
        return next((c for c in smaller if c.memory.needed <= limit), smallest)

    def for_inference(self) -> Layout:
        """A forward pass stores nothing, so a few thousand tokens fit wherever the weights do."""
        examples = sum(self.workload.lengths.values())
        window = dataclasses.replace(self, batch_size=min(_INFERENCE_WINDOW, examples))
        base = min(
            window._shapes(),
            key=lambda shape: speed.work(self.model, shape, self.workload, self.device).flops,
        )
        rows = self.mechanics.micro_batch_size
        if rows == "auto":
            rows = max(1, _INFERENCE_PASS_TOKENS // base.row_length)
        return dataclasses.replace(base, micro_batch_size=min(rows, base.max_rows))

    @property
    def precision(self) -> str:
        asked = self.mechanics.precision
        if asked == "float16" and self.device.kind == "tpu":
            raise UsageError("A TPU does not compute in float16. Use --precision=bfloat16.")
        return self.device.precision if asked == "auto" else asked

    def _shapes(self) -> Iterator[Layout]:
        """One-row layouts, with each number of slots that is worth trying."""
        workload, device = self.workload, self.device
        length = round_up(workload.longest, 128 if device.kind == "tpu" else 8)
        least = workload.most_scored
        if self.model.head == SPAN:
            slots = {length}
        elif self.mechanics.packing:
            typical = length / workload.mean_length * workload.scored(workload.mean_length)
            slots = {math.ceil(typical * factor) for factor in (1, 1.15, 1.4, 2, 3)}
        else:
            slots = {least}
        slots = {max(number, least) for number in slots}
        tile = 4 if device.kind == "cpu" else 8
        for number in sorted({min(n if n <= 4 else round_up(n, tile), length) for n in slots}):
            yield Layout(
                *(self.batch_size, device.replicas, length, number),
                micro_batch_size=1,
                precision=self.precision,
                packing=self.mechanics.packing,
            )

    def _layouts(self) -> Iterator[Layout]:
        asked = self.mechanics
        policies = RECOMPUTE_POLICIES if asked.recompute == "auto" else [asked.recompute]
        for shape in self._shapes():
            most = shape.max_rows
            if asked.micro_batch_size != "auto":
                sizes = {min(asked.micro_batch_size, most)}
            else:
                if self.device.kind == "cpu" and most * shape.row_length > 2 * _CPU_PASS_TOKENS:
                    most = min(most, max(1, _CPU_PASS_TOKENS // shape.row_length))
                even = {math.ceil(most / passes) for passes in range(1, 33)}
                sizes = {*range(1, min(most, 32) + 1), *range(40, min(most, 512), 8), *even}
            for size in sorted(sizes):
                for policy in policies:
                    yield dataclasses.replace(shape, micro_batch_size=size, recompute=policy)

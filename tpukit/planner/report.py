"""Puts a plan into words."""

import dataclasses
from collections.abc import Iterator

from tpukit.console import count
from tpukit.devices import backends, table
from tpukit.devices.table import GIB
from tpukit.planner.layout import Layout
from tpukit.planner.search import MECHANICS, Candidate, Planner


def describe_layout(plan: Candidate) -> str:
    layout = plan.layout
    usual = layout.stages[0]
    spill = f" (then {layout.spill_rows} at a time for any left)" * bool(layout.spill_rows)
    long = f"; longer texts in {describe_long(layout.long)}" if layout.long else ""
    return (
        f"{'up to ' * (layout.packing and usual.passes > 1)}"
        f"{count(usual.passes, 'pass', 'passes')} of {count(usual.size, 'row')} "
        f"x {layout.row_length} tokens{spill}, recompute {layout.recompute}"
        f"{', optimizer sharded' * layout.sharded}{long}"
    )


def describe_long(long: Layout) -> str:
    rows = count(long.micro_batch_size, "row")
    return f"passes of {rows} x {long.row_length} tokens, recompute {long.recompute}"


def nothing_fits(planner: Planner, smallest: Candidate, excess: float | None = None) -> str:
    """Says by how much the smallest layout is too large, and what would fit.

    `excess` is the device's own figure, where it gave one.
    """
    needed, device = smallest.memory.needed / GIB, planner.device
    over = excess / GIB if excess else needed - device.memory_gib
    if over > 0:
        amount = f"{over:.2f} GiB over the {device.memory_gib:.2f} GiB of one replica"
    else:
        amount = f"refused by the device, though it should take only {needed:.2f} GiB"
    # A device that has refused has less room than the table says.
    room = min(device.memory_gib, needed - over if over > 0 else 0.9 * needed)
    tighter = dataclasses.replace(device, memory_gib=room)
    ways = list(remedies(dataclasses.replace(planner, device=tighter)))
    return (
        f"Even {describe_layout(smallest)} is {amount}. A smaller batch would not help. "
        f"What would fit: {'; '.join(ways) or 'a smaller model'}."
    )


def remedies(planner: Planner) -> Iterator[str]:
    """Changes that make a job fit when no choice of mechanics does, the least drastic first."""
    planner = planner.freed(*MECHANICS, "precision")

    def fits(**changes: object) -> bool:
        return dataclasses.replace(planner, **changes).choose().fits  # type: ignore[arg-type]

    if fits():
        yield f"--precision={planner.precision}"
        return
    if not planner.device.shards and fits(device=backends.driving("jax", planner.device)):
        yield "--backend=jax, which can shard the optimizer"
    for length in (
        n for n in (4096, 2048, 1024, 512, 384, 256, 128, 64) if n < planner.workload.longest
    ):
        if fits(workload=planner.workload.cut_to(length)):
            yield f"--max_seq_length={length}"
            break
    if not planner.model.lora_rank and fits(model=dataclasses.replace(planner.model, lora_rank=8)):
        yield "--lora_rank=8"
    tpus = [table.lookup(f"{generation}-8") for generation in table.TPUS]
    others = tpus if planner.device.kind == "tpu" else table.GPUS.values()
    for device in sorted(others, key=lambda device: device.memory_gib):
        if device.memory_gib > planner.device.memory_gib and fits(device=device):
            yield f"a device with more memory, such as {device.name}"
            break

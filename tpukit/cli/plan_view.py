"""Draws the result of `tpukit plan` for a person."""

from collections.abc import Iterator, Mapping
from typing import Any

import rich.console
import rich.text

from tpukit.console import count, duration

_BAR = 60
_TERMS = {  # the letter and the colour of each part of the bar
    "weights": ("W", "blue"),
    "optimizer": ("O", "cyan"),
    "gradient_sums": ("G", "green"),
    "activations": ("A", "yellow"),
    "logits": ("L", "magenta"),
    "headroom": ("h", "bright_black"),
}
Plan = Mapping[str, Any]


def show(plan: Plan) -> None:
    console = rich.console.Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for section in (_verdict, _memory, _settings, _data, _costs):
        if lines := list(section(plan)):
            console.print(*lines, sep="\n", end="\n" if section is _costs else "\n\n")


def _verdict(plan: Plan) -> Iterator[str | rich.text.Text]:
    yield (
        f"{plan['model']} ({plan['parameters'] / 1e6:,.0f}M parameters), "
        f"{plan['batch_size']:,} x {plan['max_seq_length']} tokens, "
        f"on {plan['accelerator']} ({count(plan['replicas'], 'replica')})"
    )
    verdict, colour = ("Fits", "green") if plan["fits"] else ("Over budget", "red")
    sizes = f"needs {plan['needed_gib']:.2f} of {plan['available_gib']:.2f} GiB per replica."
    yield rich.text.Text.assemble((f"{verdict}: ", f"bold {colour}"), sizes)
    if nearest := plan.get("nearest_fit"):
        yield f"Nearest that fits, at the same batch size: {_flags(nearest)}"
    if plan.get("advice"):
        yield plan["advice"]


def _memory(plan: Plan) -> Iterator[str | rich.text.Text]:
    per_gib = _BAR / max(plan["needed_gib"], plan["available_gib"])
    bar, total = rich.text.Text(), 0.0
    for name, (letter, colour) in _TERMS.items():
        total += plan["memory_gib"][name]
        bar.append(letter * (round(total * per_gib) - len(bar)), colour)
    bar.pad_right(_BAR - len(bar), ".")
    edge = round(plan["available_gib"] * per_gib)
    yield rich.text.Text.assemble("  |", bar[:edge], "|", bar[edge:])
    for name, (letter, colour) in _TERMS.items():
        row = f" {name.replace('_', ' '):14}{plan['memory_gib'][name]:6.2f} GiB"
        yield rich.text.Text.assemble("  ", (letter, colour), row)


def _settings(plan: Plan) -> Iterator[str]:
    yield f"Settings: {_flags(plan)} --{'' if plan['packing'] else 'no'}packing"
    if plan["spill_rows"]:
        yield f"An update with more rows than usual ends with passes of {plan['spill_rows']}."
    if plan["long_rows"]:
        yield f"Texts of over {plan['row_length']} tokens go in {plan['long_rows']}."
    yield "             rows  passes  recompute     GiB   FLOPs    time"
    for index, each in enumerate([plan, *plan["alternatives"]]):
        name = "this plan" if index == 0 else "fits" if each["fits"] else "too big"
        yield (
            f"  {name:10}{each['micro_batch_size']:5}{each['mean_passes']:8.3g}  "
            f"{each['recompute']:10}{each['needed_gib']:7.2f}{each['relative_flops']:7.2f}x"
            f"{each['relative_time']:7.2f}x{'  sharded' * each['shard_optimizer']}"
        )


def _data(plan: Plan) -> Iterator[str]:
    data = plan["data"]
    if not data:
        yield "Examples are taken to be of full length. Add --train_files to plan for real ones."
        return
    yield (
        f"{'All' if data['complete'] else 'The first'} {count(data['sampled_examples'], 'example')}"
        f": {data['mean_length']:.0f} tokens on average, {data['longest']} at most."
    )
    if plan["packing"]:
        yield f"Packing computes {data['packing_gain']:.1f}x fewer rows of {plan['row_length']}."
    length, cut = f"--max_seq_length={plan['max_seq_length']}", data["truncated_share"]
    if data["reads_whole"]:
        questions = f" {cut:.1%} have their question cut." * bool(cut)
        yield f"Texts are read whole, in windows of {length}.{questions}"
        return
    others = "".join(f"; {n} would cut {x:.1%}" for n, x in data["share_longer_than"].items())
    yield f"{length} cuts {cut:.1%}{others}."


def _costs(plan: Plan) -> Iterator[str]:
    if plan["seconds_per_update"] is None:
        yield "Time: unknown, as tpukit does not know this device's speed."
    else:
        total = ". Add --num_examples for a total"
        if plan["seconds"]:
            total = f", {duration(plan['seconds'])} for {count(plan['updates'], 'update')}"
        yield f"Modelled time: {plan['seconds_per_update']:.2g} s an update{total}."
    yield f"Host memory: about {plan['host_gib']:.1f} GiB."
    yield "The number of examples affects neither device memory nor host memory."


def _flags(plan: Plan) -> str:
    names = ("precision", "micro_batch_size", "recompute")
    sharding = ["--backend=jax", "--shard_optimizer=true"] * plan["shard_optimizer"]
    return " ".join([*(f"--{name}={plan[name]}" for name in names), *sharding])

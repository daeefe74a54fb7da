"""The work in an update, and its time as a sum of parts, for on a real device they do not overlap.

Each part is first given the time that it would take at the device's peak. `COSTS` then says how
much longer it really takes: see docs/performance.md for the measurements and the errors.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from tpukit.devices.table import Accelerator
from tpukit.models.architecture import Architecture
from tpukit.models.families.base import Cost
from tpukit.planner.layout import Layout
from tpukit.planner.workload import Workload


class Parts(NamedTuple):
    matmuls: float = 0
    sweeps: float = 0  # over activations, between the matmuls
    scores: float = 0  # sweeps over attention's scores
    layers: float = 0  # what a layer costs in a pass of any size
    weights: float = 0  # reading and casting them, and adding to the gradient sums
    optimizer: float = 0


COSTS = Parts(matmuls=1.48, sweeps=1.52, scores=1.06, layers=1.9, weights=1.7, optimizer=1.84)

_LAYER_SECONDS = 1e-4  # on every device: where it is less, the plan errs toward few large passes
_OPTIMIZER_BYTES = 32  # for each parameter: the norm, then AdamW's four reads and three writes
# These two are not measured. They make sharding a way to save memory, and never one to save time.
_LINK_SLOWDOWN = 10  # the links between replicas, against their own memory
_MORE_CALLS = 1  # each matrix is exchanged by itself, which costs about as much as one pass more


@dataclasses.dataclass(frozen=True)
class Work:
    """One replica's share of an average update."""

    passes: float
    rows: float  # as computed, so with the empty ones. A long one counts as several
    flops: float
    seconds: float


def row_flops(model: Architecture, length: float, slots: float, recompute: str = "none") -> float:
    """Matmul FLOPs to train on one row. The last block runs on the slots only, but for K and V."""
    spec, width = model.spec, model.spec.hidden_size
    queries = (spec.layers - 1) * length + model.last_queries(length, slots)
    cost = _cost(model, 1)
    dense = 2 * queries * cost.query_weights + 2 * spec.layers * length * cost.key_weights
    adapters = 2 * length * model.adapter_parameters
    scores, again = _scores(model, length, slots, recompute)
    # Two matmuls, and for each term of a bias one of twice the size.
    attention = 2 * scores * 2 * width * (1 + (model.bias_terms or 0))
    head = 2 * slots * model.head.weights_for_slot
    again = 2 * again * width + (dense + adapters + attention) * (recompute == "full")
    # Backwards, a matmul costs as much again for each operand that needs a gradient.
    return (2 if model.lora_rank else 3) * dense + 3 * (adapters + attention + head) + again


def work(model: Architecture, layout: Layout, workload: Workload, device: Accelerator) -> Work:
    filled = workload.replica_rows(layout)
    passes, rows = computed(layout, filled)
    if device.op_by_op:  # it computes no empty row. It skips padding too, so this is a bound
        rows = float(filled.mean())
    flops = _flops(model, layout, rows)
    time = seconds(parts(model, layout, device, passes, rows))
    if long := layout.long:
        filled, odds = workload.long_rows(layout)
        more = float(np.ceil(filled / long.micro_batch_size) @ odds)
        long_rows = float(filled @ odds) if device.op_by_op else more * long.micro_batch_size
        # Less what an update takes with no pass at all, which is counted already.
        with_them, without = (parts(model, long, device, *x) for x in ((more, long_rows), (0, 0)))
        time += seconds(with_them) - seconds(without)
        flops += _flops(model, long, long_rows) - _flops(model, long, 0)
        passes, rows = passes + more, rows + long_rows * long.row_length / layout.row_length
    return Work(passes, rows, flops, time)


def seconds(at_peak: Parts, costs: Parts = COSTS) -> float:
    return sum(part * cost for part, cost in zip(at_peak, costs, strict=True))


def parts(
    model: Architecture, layout: Layout, device: Accelerator, passes: float, rows: float
) -> Parts:
    """The seconds, at the device's peak, of an update that computes `rows` in `passes`."""
    spec, recompute = model.spec, layout.recompute
    size = 4 if layout.precision == "float32" else 2
    bandwidth = device.bandwidth_gbs * 1e9
    last = model.last_queries(layout.row_length, layout.slots)
    queries = rows * ((spec.layers - 1) * layout.row_length + last)
    again = _replayed(model, layout, rows) / (rows or 1)

    cost = _cost(model, 4 // size)
    forwards = cost.swept_forwards
    backwards = cost.swept_backwards + 30 * spec.hidden_size * bool(model.lora_rank)
    swept = size * queries * (forwards * (1 + again + (recompute == "full")) + backwards)
    swept += 24 * rows * layout.slots * model.head.outputs
    swept += size * queries * 6 * spec.hidden_size * (recompute == "attention")  # queries and keys
    scores, rescored = _scores(model, layout.row_length, layout.slots, recompute)
    once = 11 + 12 * (model.bias_terms or 0) + 4 * (again + (recompute == "full"))
    score_sweeps = rows * spec.heads * (once * scores + 4 * rescored)

    # A pass touches only a few rows of an embedding table.
    used = model.parameters - model.embedding_parameters * (not model.head.scores_words)
    trained = min(used, model.trained_parameters)
    casts = 0 if size == 4 else 1 if layout.casts_once else passes * (1 + (recompute == "full"))
    additions = passes - (layout.stages[0].passes == 1)
    moved = 6 * used * casts + 2 * size * used * passes + trained * (6 * passes + 8 * additions)
    # Unsharded, the replicas exchange all gradients once. Sharded, they do half of that each pass.
    exchanged = 4 * model.trained_parameters * layout.sharded * (max(passes, 1) - 1 + _MORE_CALLS)
    shares = layout.replicas if layout.sharded else 1

    return Parts(
        matmuls=_flops(model, layout, rows) / peak_flops(device, layout.precision),
        sweeps=swept / bandwidth,
        scores=score_sweeps * size / bandwidth,
        layers=_LAYER_SECONDS * passes * spec.layers * (1 + (again + (recompute == "full")) / 3),
        weights=(moved + _LINK_SLOWDOWN * exchanged) / bandwidth,
        optimizer=_OPTIMIZER_BYTES * model.trained_parameters / shares / bandwidth,
    )


def computed(layout: Layout, filled: np.ndarray) -> tuple[float, float]:
    """The mean number of passes, and of the rows in them, for updates that fill so many rows."""
    passes = rows = 0.0
    for stage in layout.own_stages:
        reached = float(np.ceil((filled - stage.start) / stage.size).clip(0, stage.passes).mean())
        passes, rows = passes + reached, rows + reached * stage.size
    return passes, rows


def peak_flops(device: Accelerator, precision: str) -> float:
    return device.tflops * 1e12 * (0.5 if precision == "float32" else 1)


def mfu_per_token(
    model: Architecture, workload: Workload, device: Accelerator, precision: str
) -> float | None:
    """The share of the devices' peak that one real token a second uses, if the peak is known."""
    if not device.known_speed:
        return None
    length = workload.mean_length
    useful = row_flops(model, length, workload.scored(length)) / length
    return useful / (peak_flops(device, precision) * device.replicas)


def _flops(model: Architecture, layout: Layout, rows: float) -> float:
    shape = model, layout.row_length, layout.slots
    flops = rows * row_flops(*shape, layout.recompute)
    if loss := model.head.batch_loss:
        flops += _replayed(model, layout, rows) * row_flops(*shape) / (2 if model.lora_rank else 3)
        scores = loss.blocks(layout.batch_size) * loss.scores(layout.batch_size, layout.texts)
        flops += 3 * 2 * scores * model.head.outputs
    return flops


def _replayed(model: Architecture, layout: Layout, rows: float) -> float:
    """The rows that go forwards twice, for a loss over the whole batch."""
    return max(rows - layout.holds * layout.micro_batch_size, 0) if model.head.batch_loss else 0


def _scores(
    model: Architecture, length: float, slots: float, recompute: str
) -> tuple[float, float]:
    """Those of one head in a row, and how many of them the backward pass works out again."""
    scores = again = 0.0
    for blocks, queries, reach in model.attention(length, slots):
        scores += blocks * queries * reach.keys
        if not reach.stored or (recompute == "attention" and not model.bias_terms):
            again += blocks * queries * reach.keys
    return scores, again


def _cost(model: Architecture, wide: int) -> Cost:
    spec = model.spec
    return spec.family.cost(spec.hidden_size, spec.intermediate_size, spec.hidden_size, wide)

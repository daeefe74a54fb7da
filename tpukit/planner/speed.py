"""The work in an update, and its time under a roofline model (Williams et al. 2009)."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from tpukit.devices.table import Accelerator
from tpukit.models.spec import MASKED_LM, SEQUENCE, Architecture
from tpukit.planner.layout import Layout
from tpukit.planner.workload import Workload

_PASS_BYTES = 12  # per trained parameter: read it, and read and write its gradient sum
_FROZEN_PASS_BYTES = 4
_UPDATE_BYTES = 32  # per trained parameter: the norm, then AdamW's four reads and three writes


@dataclasses.dataclass(frozen=True)
class Work:
    """One replica's share of an average update."""

    passes: float
    rows: float  # as computed, so with the empty ones that fill a static shape
    flops: float
    seconds: float


def row_flops(model: Architecture, length: float, slots: float, recompute: str = "none") -> float:
    """Matmul FLOPs to train on one row. The last block runs on the slots only, but for K and V."""
    spec, width = model.spec, model.spec.hidden_size
    queries = (spec.layers - 1) * length + slots
    dense = 2 * queries * 2 * width * (width + spec.intermediate_size)
    dense += 2 * spec.layers * length * 2 * width * width
    adapters = 2 * length * model.adapter_parameters
    attention = 2 * queries * 2 * length * width
    head = 2 * slots * width * (model.outputs + width * (model.head in (SEQUENCE, MASKED_LM)))
    again = {"none": 0, "attention": attention / 2, "full": dense + adapters + attention}[recompute]
    # Backwards, a matmul costs as much again for each operand that needs a gradient.
    return (2 if model.lora_rank else 3) * dense + 3 * (adapters + attention + head) + again


def work(model: Architecture, layout: Layout, workload: Workload, device: Accelerator) -> Work:
    if layout.packing:
        total = workload.rows(layout.batch_size, layout.row_length, layout.slots)
    else:
        total = np.array([layout.batch_size])
    rows = np.ceil(total / layout.replicas)
    passes = np.ceil(rows / layout.micro_batch_size)
    if device.kind != "cpu":  # one shape. A CPU also skips padding, so for it this is a bound
        rows = passes * layout.micro_batch_size
    flops = rows * row_flops(model, layout.row_length, layout.slots, layout.recompute)
    seconds = roofline(model, device, layout.precision, flops, passes)
    return Work(*(float(values.mean()) for values in (passes, rows, flops, seconds)))


def roofline(
    model: Architecture, device: Accelerator, precision: str, flops: ArrayLike, passes: ArrayLike
) -> np.ndarray:
    """The seconds of an update that does `flops` in `passes`, and then runs the optimizer."""
    swept = model.parameters  # a pass touches only a few rows of an embedding table
    if model.head != MASKED_LM:
        swept -= model.spec.embedding_parameters
    trained = min(swept, model.trained_parameters)
    traffic = np.multiply(passes, _PASS_BYTES * trained + _FROZEN_PASS_BYTES * (swept - trained))
    bandwidth = device.bandwidth_gbs * 1e9
    seconds = np.maximum(np.divide(flops, peak_flops(device, precision)), traffic / bandwidth)
    return seconds + _UPDATE_BYTES * model.trained_parameters / bandwidth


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

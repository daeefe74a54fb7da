"""Runs a model on one device over examples in memory, with no files and no input pipeline.

Examples of like length are padded into passes. An engine that compiles each shape gets few shapes.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from tpukit.engines.single import Single
from tpukit.models import padded
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.ops import Tensor, Tensors
from tpukit.tasks.base import Scored, Task
from tpukit.training import out_of_memory
from tpukit.training.inference import check_finite

Record = Mapping[str, Sequence[Any]]

_INPUTS = ("input_ids", "token_type_ids", "real", "picks", "slot_examples")
_WINDOW = 4096  # examples that are sorted together
_PASS_TOKENS = 1024
_SHORTEST = 16  # of the lengths that are compiled


class Answering:
    """It has no state that a call changes, so threads may share it."""

    def __init__(self, device: Single, network: Network, task: Task) -> None:
        self._task, self._any_shape = task, device.any_shape
        self._reads = task.head_class.reads
        matrices = network.matrices() if network.precision != "float32" else []
        with device.scope():
            narrow = [ops.cast(each.value, network.precision) for each in matrices]

        def forward(inputs: Tensors, copies: Sequence[Tensor]) -> Tensor:
            ids, types, real, picks, slots = map(inputs.get, _INPUTS)
            rows = padded.rows_of(network.architecture, ids, real, types)
            if task.head_class.reads != "all":
                rows.update(picks=picks, slot_examples=slots)
            mode = Mode(device.compiler, copies=dict(zip(map(id, matrices), copies, strict=True)))
            return task.output(network(rows, mode=mode), {**rows, "labels": ops.zeros_like(picks)})

        self._run = device.program(forward, _INPUTS, network.weights, narrow)
        longest = 1 if device.any_shape else task.tokenizing.max_length
        for length in {self._rounded(size) for size in range(1, longest + 1)}:
            blank = [0] * length  # so that no single text waits for tracing or compiling
            self._pass([{"input_ids": blank, "token_type_ids": blank}])

    def scored(self, records: Iterable[Record]) -> Scored:
        records = iter(records)
        while window := list(itertools.islice(records, _WINDOW)):
            outputs: dict[int, np.ndarray] = {}
            for indices in self._passes(window):
                outputs.update(zip(indices, self._pass([window[i] for i in indices]), strict=True))
            yield from ((record, outputs[index]) for index, record in enumerate(window))

    def _passes(self, window: Sequence[Record]) -> Iterator[list[int]]:
        order = sorted(range(len(window)), key=lambda index: -len(window[index]["input_ids"]))
        start = 0
        while start < len(order):
            size = max(_PASS_TOKENS // self._rounded(len(window[order[start]]["input_ids"])), 1)
            yield order[start : start + size]
            start += size

    def _pass(self, records: Sequence[Record]) -> list[np.ndarray]:
        """The outputs at each record's scored positions. The first record is the longest."""
        length, picks = self._rounded(len(records[0]["input_ids"])), list(map(self._picks, records))
        if self._any_shape:
            rows, slots = len(records), max(1, *map(len, picks))
        else:
            rows, slots = _power_of_two(len(records)), 1 if self._reads == "first" else length

        def matrix(lines: Iterable[Sequence[int]], width: int, marks: bool = False) -> np.ndarray:
            filled = np.zeros((rows, width), np.int32)
            for row, line in zip(filled, lines, strict=False):
                row[: len(line)] = 1 if marks else line
            return filled

        ids, types = ([record[name] for record in records] for name in _INPUTS[:2])
        inputs = (
            *(matrix(ids, length), matrix(types, length), matrix(ids, length, marks=True)),
            *(matrix(picks, slots), matrix(picks, slots, marks=True)),
        )
        with out_of_memory.explaining(lambda: "The device has no room for the model's work."):
            outputs = self._run(dict(zip(_INPUTS, inputs, strict=True)))
        used = [row[: len(own)] for row, own in zip(outputs, picks, strict=False)]
        check_finite(np.concatenate(used), "this input")
        return used

    def _picks(self, record: Record) -> Sequence[int]:
        if self._reads == "all":
            return range(len(record["input_ids"]))
        return record.get("positions", [0])

    def _rounded(self, length: int) -> int:
        if self._any_shape:
            return max(length, 1)
        return min(max(_power_of_two(length), _SHORTEST), self._task.tokenizing.max_length)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

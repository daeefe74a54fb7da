"""Runs a model on one device over examples in memory, with no files and no input pipeline.

Examples of like length are padded into passes. An engine that compiles each shape gets few shapes.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tpukit.config import USUAL_LENGTH
from tpukit.engines.base import Engine
from tpukit.models import padded
from tpukit.models.mode import Mode
from tpukit.models.network import Network
from tpukit.models.ops import Tensors
from tpukit.planner.layout import Layout
from tpukit.tasks.base import Scored, Task
from tpukit.training import out_of_memory
from tpukit.training.inference import check_finite
from tpukit.training.sorted_passes import by_length

Record = Mapping[str, Sequence[Any]]

_INPUTS = ("input_ids", "token_type_ids", "real", "picks", "slot_examples")
_WINDOW = 4096  # examples that are sorted together
_PASS_TOKENS = 1024
_SHORTEST = 16  # of the lengths that are compiled


class Answering:
    """It has no state that a call changes, so threads may share it."""

    def __init__(self, engine: Engine, network: Network, task: Task) -> None:
        self._task, self._any_shape = task, engine.any_shape
        self._reads, longest = task.head_class.reads, task.tokenizing.max_length
        layout = Layout(1, 1, longest, longest, 1, precision=network.precision, trimmed=True)
        builder = engine.builder(network.spec, layout)
        matrices = network.matrices() if network.precision != "float32" else []
        with engine.scope():
            copies = {id(each): _narrowed(each, network.precision) for each in matrices}

        def forward(inputs: Tensors) -> Tensors:
            ids, types, real, picks, slots = map(inputs.get, _INPUTS)
            rows = padded.rows_of(network.architecture, ids, real, types)
            if task.head_class.reads != "all":
                rows.update(picks=picks, slot_examples=slots)
            held = {key: ops.convert_to_tensor(each.value) for key, each in copies.items()}
            logits = network(rows, mode=Mode(builder.compiler, copies=held))
            return {"outputs": task.output(logits, {**rows, "labels": ops.zeros_like(picks)})}

        self._run = builder.on_replicas(forward, [*network.weights, *copies.values()])
        sizes = [1] if self._any_shape else range(1, min(longest, USUAL_LENGTH) + 1)
        for length in set(map(self._rounded, sizes)):
            blank = [0] * length  # so that no usual text waits for tracing or compiling
            self._pass([{"input_ids": blank, "token_type_ids": blank}])

    def scored(self, records: Iterable[Record]) -> Scored:
        records = iter(records)
        while window := list(itertools.islice(records, _WINDOW)):
            outputs: dict[int, np.ndarray] = {}
            lengths = [self._rounded(len(record["input_ids"])) for record in window]
            for indices in by_length(lengths, _PASS_TOKENS):
                outputs.update(zip(indices, self._pass([window[i] for i in indices]), strict=True))
            yield from ((record, outputs[index]) for index, record in enumerate(window))

    def _pass(self, records: Sequence[Record]) -> list[np.ndarray]:
        """The outputs at each record's scored positions. The first decides the length."""
        length, picks = self._rounded(len(records[0]["input_ids"])), list(map(self._picks, records))
        if self._any_shape:
            rows, slots = len(records), max(1, *map(len, picks))
        else:
            rows, slots = _power_of_two(len(records)), 1 if self._reads == "first" else length

        def matrix(lines: Iterable[Sequence[int]], width: int, marks: bool = False) -> np.ndarray:
            filled = np.zeros((rows, width), np.int32)
            for row, line in zip(filled, lines, strict=False):
                row[: len(line)] = 1 if marks else line
            return filled[None]  # for the one replica

        ids, types = ([record[name] for record in records] for name in _INPUTS[:2])
        inputs = (
            *(matrix(ids, length), matrix(types, length), matrix(ids, length, marks=True)),
            *(matrix(picks, slots), matrix(picks, slots, marks=True)),
        )
        with out_of_memory.explaining(lambda: "The device has no room for the model's work."):
            outputs = self._run(dict(zip(_INPUTS, inputs, strict=True)))["outputs"]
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


def _narrowed(matrix: keras.Variable, precision: str) -> keras.Variable:
    value = ops.cast(matrix.value, precision)
    return keras.Variable(value, dtype=precision, trainable=False, autocast=False)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

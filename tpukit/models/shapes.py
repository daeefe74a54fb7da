"""The weights of each kind of layer, by name and shape, in the order in which they are made."""

import math
from collections.abc import Iterable, Mapping

Shapes = Mapping[str, tuple[int, ...]]
Layers = Mapping[str, Shapes]
"""The layers of one part of a model: the embeddings, a block or the head."""


def linear(inputs: int, outputs: int, lora_rank: int = 0, bias: bool = True) -> Shapes:
    adapter = {"kernel_lora_down": (inputs, lora_rank), "kernel_lora_up": (lora_rank, outputs)}
    shift = {"bias": (outputs,)} if bias else {}
    return {"kernel": (inputs, outputs), **shift, **(adapter if lora_rank else {})}


def norm(width: int, bias: bool = True) -> Shapes:
    return {"gamma": (width,), **({"beta": (width,)} if bias else {})}


def table(entries: int, width: int) -> Shapes:
    return {"embeddings": (entries, width)}


def is_adapter(name: str) -> bool:
    return "_lora_" in name


def size(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))

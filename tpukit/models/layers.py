"""What is computed with the layers of `shapes`. Each has its weights as attributes."""

from typing import Any

from tpukit.models import kernels, ops
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor

LORA_SCALE = 2.0  # alpha / rank in Hu et al. 2021, "LoRA"
_MOST_ENTRIES = 1024  # that a matmul looks up, as its cost grows with their number


def linear(layer: Any, x: Tensor, mode: Mode) -> Tensor:
    """A matmul in the dtype of `x`. The kernel that follows it adds the bias."""
    return _adapted(layer, x, mode.matrix(layer.kernel), getattr(layer, "kernel_lora_up", None))


def linear_in_parts(layer: Any, inputs: list[Tensor], cut: int, mode: Mode) -> list[Tensor]:
    """The outputs before `cut` for `inputs[0]`, and the others for `inputs[1]`."""
    matrices = ops.split(mode.matrix(layer.kernel), [cut], axis=-1)
    up = getattr(layer, "kernel_lora_up", None)
    ups = [None, None] if up is None else ops.split(up, [cut], axis=-1)
    return [_adapted(layer, *each) for each in zip(inputs, matrices, ups, strict=True)]


def linear_part(layer: Any, x: Tensor, part: slice, mode: Mode) -> Tensor:
    """Only these outputs."""
    up = getattr(layer, "kernel_lora_up", None)
    kernel, up = (
        None if each is None else ops.convert_to_tensor(each)[:, part]
        for each in (mode.matrix(layer.kernel), up)
    )
    return _adapted(layer, x, kernel, up)


def bias(layer: Any) -> Any | None:
    """That of a linear layer or of a LayerNorm, if it has one."""
    return getattr(layer, "bias", getattr(layer, "beta", None))


def norm(layer: Any, x: Tensor, mode: Mode, epsilon: float, dtype: str) -> Tensor:
    constants = {"epsilon": epsilon, "dtype": dtype, "parts": mode.compiler.parts}
    return mode.apply(kernels.norm, x, layer.gamma, bias(layer), **constants)


def lookup(table: Any, ids: Tensor) -> Tensor:
    return ops.take(table.embeddings, ids, axis=0)


def lookup_by_matmul(table: Any, ids: Tensor, part: slice, dtype: str) -> Tensor:
    """Looks `ids` up in `part`, for a few entries that many tokens share.

    The gradient of a gather is a scatter, which a TPU runs one token at a time.
    """
    entries = ops.convert_to_tensor(table.embeddings)[part]
    if entries.shape[0] > _MOST_ENTRIES:
        return ops.take(entries, ids, axis=0)
    return ops.cast(project(ops.one_hot(ids, entries.shape[0], dtype=dtype), entries), "float32")


def pick(rows: Tensor, picks: Tensor) -> Tensor:
    """The places `picks` of each row, by a matmul for the same reason."""
    return ops.matmul(ops.one_hot(picks, ops.shape(rows)[1], dtype=ops.dtype(rows)), rows)


def project(x: Tensor, kernel: Any, transposed: bool = False) -> Tensor:
    """[rows, length, inputs] @ [inputs, outputs], as one two-dimensional matmul."""
    kernel = ops.cast(ops.convert_to_tensor(kernel), x.dtype)
    flat = ops.reshape(x, (-1, x.shape[-1]))
    flat = ops.einsum("ti,oi->to", flat, kernel) if transposed else ops.matmul(flat, kernel)
    return ops.reshape(flat, (-1, ops.shape(x)[1], flat.shape[-1]))


def _adapted(layer: Any, x: Tensor, kernel: Any, up: Any) -> Tensor:
    if up is None:
        return project(x, kernel)
    return project(x, kernel) + project(LORA_SCALE * project(x, layer.kernel_lora_down), up)

"""The network over a tokenizer's padded batch: one example to a row, of any number and length."""

from tpukit.models import ops
from tpukit.models.architecture import Architecture
from tpukit.models.ops import Tensor, Tensors


def rows_of(architecture: Architecture, ids: Tensor, real: Tensor, types: Tensor) -> Tensors:
    """The rows for int32 tensors, of which `real` is 1 at a token and 0 in the padding."""
    ones = ops.ones_like(ids)
    counted = real if architecture.spec.family.positions_follow_padding else ones
    rows = {
        "input_ids": ids,
        "token_type_ids": types,
        "example_ids": real,
        "position_ids": ops.cumsum(counted, 1) - 1,
    }
    if architecture.head.reads == "first":
        first = ops.argmax(real, 1)  # any padding may be on the left
        rows.update(picks=first[:, None], slot_examples=ones[:, :1])
    return rows


def outputs_of(architecture: Architecture, logits: Tensor, real: Tensor) -> Tensor | Tensors:
    """The logits as transformers shapes them. For a span, they are a dict of two."""
    head = architecture.head
    if head.reads == "all":  # an answer is never in the padding
        logits = ops.where(real[..., None] > 0, logits, -1e9)
        return {f"{name}_logits": logits[..., index] for index, name in enumerate(head.labels)}
    return logits[:, 0] if head.reads == "first" else logits

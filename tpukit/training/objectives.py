"""How one replica's passes make its part of an update's gradient.

Over all replicas, an objective's gradients add up to that of its total `loss`.
"""

import functools
import math

from keras import ops

from tpukit.engines.base import Sums
from tpukit.models.heads.batch_losses import Texts
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors
from tpukit.planner.layout import Stage
from tpukit.training.passes import Passes, Started, forward


def summed_loss(passes: Passes) -> Sums:
    """For a loss to which each example adds its own part, whatever else is in the batch."""
    network = passes.network

    def loss(rows: Tensors, mode: Mode) -> tuple[Tensor, Tensors]:
        _, totals = forward(network, rows, mode, network.architecture.head.emphasis(rows))
        return totals["loss"], totals

    def one_pass(passes: Passes, stage: Stage, index: Tensor) -> Sums:
        _, totals, backward = passes.start(loss, stage, index)
        return backward(passes.scale), totals

    def program() -> Sums:
        return passes.gradient_sums(functools.partial(one_pass, passes.with_copies()))

    return passes.builder.compiled(program)()


def gathered_loss(passes: Passes) -> Sums:
    """For a loss that compares the texts of the whole batch (Gao et al. 2021, "GradCache").

    The passes run forwards, and keep only their outputs. The replicas join those in one table, and
    each works out the loss's gradient for it. The passes then run again, with the same dropout, and
    send that gradient backwards. A pass that the layout holds runs only once.
    """
    builder, layout, passes = passes.builder, passes.layout, passes.with_copies()
    first, outputs = layout.stages[0], functools.partial(forward, passes.network)
    held = passes.start(outputs, first, 0) if layout.holds else None
    table = builder.across(builder.compiled(lambda: _own_outputs(passes, held))())

    def program() -> Sums:
        whole, slopes = _loss_and_gradient(passes, table)

        def one_pass(stage: Stage, index: Tensor) -> Sums:
            is_held = held is not None and stage == first
            _, totals, backward = held if held and is_held else passes.start(outputs, stage, index)
            numbers = passes.one(stage, index)[0]["slot_examples"]
            return backward(ops.take(slopes, numbers, axis=0)), totals

        sums, totals = passes.gradient_sums(one_pass)
        once = ops.cast(ops.equal(passes.place[-1], 0), "float32")  # for all the replicas
        return sums, {**totals, **{name: x * once for name, x in whole.items()}}

    return builder.compiled(program)()


def _own_outputs(passes: Passes, held: Started | None) -> Tensor:
    """A line for each text of the batch, by its number, with all that `Texts` says of it.

    The lines of other replicas' texts are 0, and the first line takes the empty slots.
    """
    layout, network, lines = passes.layout, passes.network, passes.layout.texts + 1
    widths = network.architecture.head.outputs, 1, 1, math.prod(passes.packed["labels"].shape[2:])

    def add(stage: Stage, index: Tensor, table: Tensor, found: Tensor | None = None) -> Tensor:
        rows, mode = passes.one(stage, index)
        found = forward(network, rows, mode)[0] if found is None else found
        parts = found, rows["slot_owners"], rows["slot_lengths"], rows["labels"]
        columns = [
            ops.reshape(ops.cast(x, "float32"), (-1, width))
            for x, width in zip(parts, widths, strict=True)
        ]
        numbers = ops.reshape(rows["slot_examples"], (-1,))
        return table + ops.segment_sum(ops.concatenate(columns, 1), numbers, num_segments=lines)

    table = ops.zeros((lines, sum(widths)), "float32")
    if held:
        table = add(layout.stages[0], 0, table, held[0])
    for stage in layout.stages[bool(held) :]:
        table = passes.builder.repeat(functools.partial(add, stage), passes.reached(stage), table)
    return table


def _loss_and_gradient(passes: Passes, table: Tensor) -> tuple[Tensors, Tensor]:
    """The batch's totals, and the scaled gradient of its loss for each line's output."""
    builder, layout, head = passes.builder, passes.layout, passes.network.architecture.head
    loss, width, labels = head.batch_loss, head.outputs, passes.packed["labels"]
    assert loss is not None
    texts = Texts(
        examples=layout.batch_size,
        outputs=table[1:, :width],
        owners=ops.cast(table[1:, width], "int32"),
        lengths=table[1:, width + 1],
        labels=ops.cast(ops.reshape(table[1:, width + 2 :], (-1, *labels.shape[2:])), labels.dtype),
    )

    def add(block: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        value, gradient = builder.gradient(
            lambda x: loss(texts._replace(outputs=x), block), texts.outputs
        )
        return sums[0] + value, sums[1] + gradient

    start = ops.zeros((), "float32"), ops.zeros_like(texts.outputs)
    total, gradient = builder.repeat(add, loss.blocks(layout.batch_size), start)
    weight, examples = ops.sum(loss.weights(texts)), ops.sum(texts.present)
    slopes = ops.pad(gradient, ((1, 0), (0, 0))) * passes.scale
    return {"loss": total, "weight": weight, "examples": examples}, slopes

"""Packs one update's examples into rows and deals the rows to the replicas, in tf.data ops."""

import dataclasses

import tensorflow as tf

from tpukit.planner.layout import Layout


@dataclasses.dataclass(frozen=True)
class Batch:
    """Examples without padding. The ragged tensors have one row for each.

    Attributes:
        positions: The tokens of each example that the head scores, in order.
        labels: A label for each of `positions.values`.
        texts: Where an example has several texts, each with a row of its own: how many.
    """

    input_ids: tf.RaggedTensor
    token_type_ids: tf.RaggedTensor
    positions: tf.RaggedTensor
    labels: tf.Tensor
    texts: tf.Tensor | None = None


def pack(batch: Batch, layout: Layout, static: bool = True) -> dict[str, tf.Tensor]:
    """Tensors that start with the replica. Unless `static`, they have no more passes than needed.

    Returns:
        [replicas, rows, row_length]: `input_ids`, `token_type_ids`, `position_ids`, and
            `example_ids`, which number the batch's texts from 1 and are 0 in padding.
        [replicas, rows, slots, ...]: `picks`, the position that each slot scores; its `labels`;
            and `slot_examples`, which are 0 where a slot is empty. For examples of several texts,
            also the `slot_owners` and `slot_lengths` that `batch_losses.Texts` describes.
        [replicas]: `rows`, how many of a replica's rows are in use. They come first.

        The same again for any longer rows, under the names that `Layout.tiers` gives.
    """
    lengths = tf.cast(batch.input_ids.row_lengths(), tf.int32)
    of_texts = {"slot_examples": tf.range(tf.size(lengths)) + 1}
    if batch.texts is not None:
        example, nth = _owners(tf.cast(batch.texts, tf.int32))
        later = layout.batch_size + of_texts["slot_examples"] - example - 1
        of_texts.update(slot_examples=tf.where(nth > 0, later, example + 1))
        of_texts.update(slot_owners=example + 1, slot_lengths=lengths)
    if layout.long is None:
        return _in_rows(batch, of_texts, layout, static)

    packed = {}
    for tier, own in layout.tiers.items():
        chosen = tf.equal(lengths > layout.row_length, bool(tier))
        marks = {name: x[chosen] for name, x in of_texts.items()}
        rows = _in_rows(_only(batch, chosen), marks, own, static)
        packed.update({tier + name: x for name, x in rows.items()})
    return packed


def _only(batch: Batch, chosen: tf.Tensor) -> Batch:
    ids, types, positions, labels = (
        tf.ragged.boolean_mask(x, chosen)
        for x in (
            *(batch.input_ids, batch.token_type_ids, batch.positions),
            batch.positions.with_values(batch.labels),
        )
    )
    return Batch(ids, types, positions, labels.values)


def _in_rows(
    batch: Batch, of_texts: dict[str, tf.Tensor], layout: Layout, static: bool
) -> dict[str, tf.Tensor]:
    """`of_texts` is what a slot says of its text. There may be no text at all."""
    lengths = tf.cast(batch.input_ids.row_lengths(), tf.int32)
    scored = tf.cast(batch.positions.row_lengths(), tf.int32)
    rows = _first_fit(lengths, scored, layout) if layout.packing else tf.range(tf.size(lengths))
    starts = _offsets(rows, lengths)
    used = tf.maximum(tf.reduce_max(rows), -1) + 1
    passes = -(-tf.maximum(used, 1) // (layout.replicas * layout.micro_batch_size))
    height = layout.max_rows if static else passes * layout.micro_batch_size
    # Row r goes to replica r % replicas, so that the replicas differ by at most one row.
    lines = rows % layout.replicas * height + rows // layout.replicas

    def spread(values: tf.Tensor, places: tf.Tensor, width: int) -> tf.Tensor:
        rest = values.shape[1:].as_list()
        size = layout.replicas * height * width
        flat = tf.scatter_nd(places[:, None], values, [size, *rest])
        return tf.reshape(flat, [layout.replicas, height, width, *rest])

    owner, position = _owners(lengths)
    token_places = tf.gather(lines * layout.row_length + starts, owner) + position
    tokens = {
        "input_ids": tf.cast(batch.input_ids.values, tf.int32),
        "token_type_ids": tf.cast(batch.token_type_ids.values, tf.int32),
        "position_ids": position,
        "example_ids": tf.gather(of_texts["slot_examples"], owner),
    }
    owner, nth = _owners(scored)
    slot_places = tf.gather(lines * layout.slots + _offsets(rows, scored), owner) + nth
    slots = {
        "picks": tf.gather(starts, owner) + tf.cast(batch.positions.values, tf.int32),
        "labels": batch.labels,
        **{name: tf.gather(x, owner) for name, x in of_texts.items()},
    }
    return {
        **{name: spread(x, token_places, layout.row_length) for name, x in tokens.items()},
        **{name: spread(x, slot_places, layout.slots) for name, x in slots.items()},
        "rows": (used + tf.range(layout.replicas - 1, -1, -1)) // layout.replicas,
    }


def _first_fit(lengths: tf.Tensor, scored: tf.Tensor, layout: Layout) -> tf.Tensor:
    """The row of each example, by first-fit decreasing (Johnson 1973).

    Examples of one size are placed together, so the loop runs once for each size.
    """
    base = layout.slots + 1
    sizes = tf.cast(lengths, tf.int64) * base + tf.cast(scored, tf.int64)
    order = tf.argsort(sizes, direction="DESCENDING", stable=True)
    distinct, _, counts = tf.unique_with_counts(tf.gather(sizes, order))
    tokens, slots = tf.cast(distinct // base, tf.int32), tf.cast(distinct % base, tf.int32)

    def place(i: tf.Tensor, room: tf.Tensor, free: tf.Tensor, log: tf.TensorArray) -> tuple:
        length, need, count = (tf.gather(values, i) for values in (tokens, slots, counts))
        fits = tf.minimum(room // length, free // tf.maximum(need, 1))
        taken = tf.clip_by_value(count - tf.cumsum(fits, exclusive=True), 0, fits)
        return i + 1, room - taken * length, free - taken * need, log.write(i, taken)

    shape, steps = tf.shape(lengths), tf.size(distinct)
    *_, log = tf.while_loop(
        lambda i, *_: i < steps,
        place,
        (
            *(0, tf.fill(shape, layout.row_length), tf.fill(shape, layout.slots)),
            tf.TensorArray(tf.int32, size=steps + 1).write(steps, lengths * 0),  # never empty
        ),
    )
    ends = tf.cumsum(tf.reshape(log.stack(), [-1]))
    sorted_rows = tf.searchsorted(ends, tf.range(shape[0]), side="right") % shape[0]
    return tf.gather(sorted_rows, tf.math.invert_permutation(order))


def _offsets(rows: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """For each example, the total size of those before it in its row."""
    order = tf.argsort(rows, stable=True)
    before = tf.cumsum(tf.gather(sizes, order), exclusive=True)
    totals = tf.math.unsorted_segment_sum(sizes, rows, tf.size(rows))
    row_starts = tf.gather(tf.cumsum(totals, exclusive=True), rows)
    return tf.gather(before, tf.math.invert_permutation(order)) - row_starts


def _owners(sizes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For items listed example by example: each one's example, and its place within that."""
    ends = tf.cumsum(sizes)
    items = tf.range(tf.reduce_sum(sizes))
    owner = tf.searchsorted(ends, items, side="right")
    return owner, items - tf.gather(ends - sizes, owner)

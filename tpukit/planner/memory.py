"""One replica's peak memory during an update, as a sum of named terms.

The counts of tensors below are those that XLA keeps on a GPU, and docs/memory.md shows how well
they agree with it. Where another device may keep more, that is counted too.
"""

import dataclasses
import functools
import math

from tpukit.devices.table import Accelerator
from tpukit.models.architecture import Architecture
from tpukit.models.heads.batch_losses import MARKS
from tpukit.planner.layout import Layout, round_up

HEADROOM = 0.1  # for the estimate's error, fragmentation and the compiled program itself
_FLOAT32 = 4
_SCORES_FOR_TERM = 4  # a term of a bias by distance is twice their size, and is copied once
_LANES, _SUBLANES = 128, 8  # a TPU pads an array's last two dimensions to multiples of these


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes."""

    weights: float
    optimizer: float
    gradient_sums: float
    activations: float
    logits: float

    @property
    def estimate(self) -> float:
        return sum(vars(self).values())

    @property
    def headroom(self) -> float:
        return HEADROOM * self.estimate

    @property
    def needed(self) -> float:
        return self.estimate + self.headroom


def estimate(model: Architecture, layout: Layout, device: Accelerator) -> Memory:
    """That of the tier which needs more. Long rows come last, when the gradient sums exist."""
    found = [_of_tier(model, layout, device)]
    if long := layout.long:
        texts = max(long.most_texts or long.texts, long.replicas * long.micro_batch_size + 1)
        extra = max(long.extra_texts, texts - long.batch_size)
        in_a_loop = dataclasses.replace(long, most_texts=texts, extra_texts=extra)
        found.append(_of_tier(model, in_a_loop, device))
    return max(found, key=lambda memory: memory.estimate)


def _of_tier(model: Architecture, layout: Layout, device: Accelerator) -> Memory:
    spec, kind = model.spec, device.kind
    lanes, sublanes = (_LANES, _SUBLANES) if kind == "tpu" else (1, 1)
    slots, outputs = round_up(layout.slots, sublanes), round_up(model.head.outputs, lanes)
    sizes = _Sizes.of(model, Layout(1, layout.replicas, 1, 1, 1, sharded=layout.sharded), kind)
    trained = _FLOAT32 * sizes.trained
    stored = _FLOAT32 if layout.precision == "float32" else 2

    # Compiled, the logits and their gradient. Op by op, their softmax and its logarithm as well.
    per_logit = 4 * _FLOAT32 if kind == "cpu" else stored + _FLOAT32
    logits: float = per_logit * layout.micro_batch_size * slots * outputs
    size = stored * layout.micro_batch_size * layout.row_length
    kept, working = (size * x for x in _activations_per_token(model, layout, kind))
    # The logits are gone before a block is worked on, and before a first pass has any sums. But a
    # pass of spilled rows has both.
    share_with_sums = (
        layout.spill_rows / layout.micro_batch_size if layout.stages[0].passes == 1 else 1
    )
    later = working + min(_FLOAT32 * sizes.own, (1 - share_with_sums) * (kept + logits))
    activations, logits = kept + working, max(0, logits - later)
    if layout.precision != "float32":
        activations += stored * sizes.blocks / (1 if layout.casts_once else spec.layers)

    # One GPU adds gradients to the sums in place. Elsewhere a pass's own, or those that the
    # replicas reduce, wait in the space that the activations free.
    waits = layout.replicas > 1 if kind == "gpu" else layout.max_passes > 1 or layout.sharded
    waiting, own = trained * waits, _FLOAT32 * sizes.own
    if kind != "gpu" and model.head.scores_words and not model.lora_rank:
        waiting += _FLOAT32 * spec.vocab_size * spec.embedding_size  # the word table gets two
    if model.head.batch_loss:
        throughout, for_loss = _gathered(model, layout, lanes)
        # Gradient sums, and a pass that is not held, come only after the loss.
        logits += throughout + max(0, for_loss - own - (working if layout.holds else activations))
    return Memory(
        weights=_FLOAT32 * sizes.whole,
        optimizer=2 * own,
        gradient_sums=own + max(0, waiting - activations - logits),
        activations=activations,
        logits=logits,
    )


def _gathered(model: Architecture, layout: Layout, lanes: int) -> tuple[float, float]:
    """What a loss over the whole batch takes in all of an update, and while it is worked out."""
    loss = model.head.batch_loss
    assert loss is not None
    table = layout.texts * round_up(model.head.outputs + MARKS, lanes)
    scores = loss.scores(layout.batch_size, layout.texts)
    packed = 4 * layout.max_rows * (layout.row_length + layout.slots)  # a batch may be very large
    return _FLOAT32 * (packed + table), _FLOAT32 * (3.5 * table + 3 * scores)


def _activations_per_token(model: Architecture, layout: Layout, kind: str) -> tuple[float, float]:
    """The numbers that the forward pass keeps, and those that one block adds going backwards."""
    spec, length, policy = model.spec, layout.row_length, layout.recompute
    sizes = spec.hidden_size, spec.intermediate_size, spec.hidden_size // spec.heads
    width, inner, head_size = (round_up(size, _LANES if kind == "tpu" else 1) for size in sizes)
    attended, terms = spec.heads * head_size, model.bias_terms or 0
    cost = spec.family.cost(width, inner, attended, 1 if layout.precision == "float32" else 2)
    # The last block computes little but its slots. It, and the embeddings, keep some of each token.
    blocks = spec.layers - 1 + model.last_queries(length, layout.slots) / length
    kept, held = 5 * width + blocks * cost.kept + 4 * attended * bool(terms), 0.0
    in_blocks, stores = False, policy == "none" or terms
    for number, queries, reach in model.attention(length, layout.slots):
        scores = spec.heads * reach.held
        own = (reach.copies - 1) * 2 * attended + scores * bool(reach.stored and stores)
        kept += number * own * queries / length
        held = max(held, scores)
        in_blocks |= not reach.stored
    gradients = cost.gradients + held * (1 + _SCORES_FOR_TERM * terms)
    gradients += 4 * attended * in_blocks  # the sums over the blocks, and what is cut into them
    if policy == "full":
        return (2 + spec.layers) * cost.carried, min(blocks, 1) * (cost.kept + held) + gradients
    working = gradients if stores else max(gradients, 2 * held)
    return kept, working + 2 * held * (kind == "cpu")  # its softmax writes out more than a GPU's


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """Counts of weights, as large as the device makes their arrays."""

    whole: int
    blocks: int
    trained: int
    own: float  # of `trained`, what one replica keeps the optimizer's state for

    @classmethod
    @functools.lru_cache(16)  # a plan asks the same for every candidate
    def of(cls, model: Architecture, layout: Layout, kind: str) -> "_Sizes":
        size = _in_tiles if kind == "tpu" else math.prod
        parts = {
            name: 1 if layout.sharded_axis(shape) is None else layout.replicas
            for name, shape in model.trained.items()
        }
        return cls(
            whole=sum(map(size, model.weights.values())),
            blocks=sum(size(x) for name, x in model.weights.items() if name.startswith("block_")),
            trained=sum(map(size, model.trained.values())),
            own=sum(size(shape) / parts[name] for name, shape in model.trained.items()),
        )


def _in_tiles(shape: tuple[int, ...]) -> int:
    """XLA lays a matrix out whichever way pads it less."""
    if len(shape) == 1:
        return round_up(shape[0], _LANES)
    *outer, a, b = shape
    padded = (round_up(x, _SUBLANES) * round_up(y, _LANES) for x, y in ((a, b), (b, a)))
    return math.prod(outer) * min(padded)

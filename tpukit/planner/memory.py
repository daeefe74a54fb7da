"""One replica's peak memory during an update, as a sum of named terms.

The counts of tensors below are those that XLA keeps for a float32 step, and docs/memory.md shows
how well they agree with it. For 16 bits they are derived, by halving what need not be float32.
"""

import dataclasses

from tpukit.models.spec import MASKED_LM, Architecture
from tpukit.planner.layout import Layout, round_up

HEADROOM = 0.1  # for the estimate's error, fragmentation and the compiled program itself
_FLOAT32 = 4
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


def estimate(model: Architecture, layout: Layout, tiled: bool = False) -> Memory:
    heads, slots = model.spec.heads, layout.slots
    head_size = model.spec.hidden_size // heads
    if tiled:
        model, head_size = _padded(model), round_up(head_size, _LANES)
        slots = round_up(slots, _SUBLANES)
    spec, trained = model.spec, _FLOAT32 * model.trained_parameters

    # The logits, their log-softmax, their softmax and their gradient.
    logits = 4 * _FLOAT32 * layout.micro_batch_size * slots * model.outputs
    tokens = layout.micro_batch_size * layout.row_length
    kept, working = (tokens * x for x in _activations_per_token(model, layout, heads, head_size))
    activations = kept + max(0, working - logits)  # the logits are gone before a block is worked on
    if layout.precision != "float32":  # the backward pass reads the 16-bit copy of each matrix
        copies = 1 if layout.recompute == "full" else spec.layers
        activations += 2 * spec.block_parameters * copies

    # A pass's own gradients wait to be added to the sums, in the space that its activations free.
    waiting = trained * (layout.max_passes > 1)
    if model.head == MASKED_LM and not model.lora_rank:  # the word table gets two gradients
        waiting += _FLOAT32 * spec.vocab_size * spec.hidden_size
    return Memory(
        weights=_FLOAT32 * model.parameters,
        optimizer=2 * trained,
        gradient_sums=trained + max(0, waiting - activations - logits),
        activations=activations,
        logits=logits,
    )


def _activations_per_token(
    model: Architecture, layout: Layout, heads: int, head_size: int
) -> tuple[float, float]:
    """What the forward pass keeps, and what the backward pass adds for one block at a time."""
    spec = model.spec
    stored = _FLOAT32 if layout.precision == "float32" else 2
    width, inner, scores = spec.hidden_size, spec.intermediate_size, heads * layout.row_length

    projections = 4 * heads * head_size * stored  # queries, keys, values and their result
    norms = 2 * (2 * width * stored + 2 * width * _FLOAT32)  # around each of two LayerNorms
    mlp = 2 * inner * stored  # before and after the activation
    adapters = 4 * width * stored * bool(model.lora_rank)
    softmax = scores * (_FLOAT32 + stored)  # before and after dropout
    block = projections + norms + mlp + adapters + softmax

    # The last block computes little but its slots.
    blocks = spec.layers - 1 + layout.slots / layout.row_length
    kept, recomputed = {
        "none": (blocks * block, 0.0),
        "attention": (blocks * (block - softmax), softmax / 2),
        "full": (max(blocks - 1, 0) * width * stored, min(blocks, 1) * block),
    }[layout.recompute]
    gradients_in_flight = _FLOAT32 * (inner + scores)
    return kept, recomputed + gradients_in_flight


def _padded(model: Architecture) -> Architecture:
    """The model whose arrays are as large as a TPU makes this one's."""
    spec = dataclasses.replace(
        model.spec,
        hidden_size=round_up(model.spec.hidden_size, _LANES),
        intermediate_size=round_up(model.spec.intermediate_size, _LANES),
        heads=1,
    )
    rank = round_up(model.lora_rank, _SUBLANES)
    return Architecture(spec, model.head, round_up(model.outputs, _LANES), rank)

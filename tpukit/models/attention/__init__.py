"""Attention within each example of a packed row, by the route that suits the row's length."""

import dataclasses
import math

from tpukit.models import ops
from tpukit.models.attention import band, blocks
from tpukit.models.attention.scores import Scores, Sight
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor

LONGEST_WHOLE = 1024  # longer rows never have all their scores in memory


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    examples: tuple[Tensor, Tensor],
    words: tuple[Tensor | None, Tensor | None],
    rate: float,
    mode: Mode,
    *,
    picks: Tensor | None = None,
    window: int | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    longest: int = 0,
) -> Tensor:
    """Maps tensors of [rows, heads, places, size] to one of [rows, places, heads, size].

    Args:
        examples: Those of the queries, and those of the keys.
        words: Dropout's lines and columns.
        picks: The places of the queries, unless there is one for each key.
        window: How far from its own place a query sees.
        bias: Is added to the scaled scores. It has their shape, but may have one row for all.
        longest: The most keys that there may be, where their number is not known yet.
    """
    length = key.shape[2]
    if window is not None and length is not None and length <= window + 1:
        window = None
    places = picks
    if window is not None and picks is None:
        places = ops.arange(ops.shape(key)[2], dtype="int32")[None]
    sight = Sight(*examples, None if window is None else places, *words)
    rate = 0.0 if words[0] is None else rate
    scores = Scores(mode, scale or query.shape[-1] ** -0.5, rate, window, picks is None)

    if bias is not None:
        return scores.whole(query, key, value, sight, bias)
    if picks is None and length is not None and band.pays(length, window):
        return band.attend(scores, query, key, value, sight)
    if (fused := scores.fused(query, key, value, sight)) is not None:
        return fused
    route = blocks.attend if (length or longest) > LONGEST_WHOLE else Scores.whole
    return route(scores, query, key, value, sight)


@dataclasses.dataclass(frozen=True)
class Reach:
    """What `attend` does for one token of a row, as counts."""

    keys: float  # that it is scored against
    held: float  # its share of the scores of one head that exist at once
    stored: bool = True  # whether those can be kept for the backward pass
    copies: int = 1  # of its key and its value


def reach(length: float, window: int | None, biased: bool) -> Reach:
    if window is not None and not biased and band.pays(math.ceil(length), window):
        return Reach(4 * window, 4 * window, copies=2)
    if length > LONGEST_WHOLE and not biased:
        return Reach(length, blocks.SIZE, stored=False)
    return Reach(length, length)

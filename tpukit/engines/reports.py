"""What an update tells the host, and how the reports of several become one."""

from tpukit.models.ops import Tensors

TOTALS = ("loss", "weight", "examples", "tokens", "computed_tokens")  # sums over the rows
_LATEST = ("learning_rate", "grad_norm")


def blank() -> Tensors:
    return dict.fromkeys((*TOTALS, *_LATEST, "skipped", "diverged"), 0.0)


def merged(report: Tensors, latest: Tensors) -> Tensors:
    return {name: x if name in _LATEST else x + report[name] for name, x in latest.items()}

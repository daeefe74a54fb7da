"""Draws how many times faster tpukit is than each peer."""

from collections.abc import Mapping
from pathlib import Path
from statistics import harmonic_mean


def draw(races: Mapping[str, Mapping[str, list[float]]], ours: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    ratios = {
        f"{name}: {peer}": harmonic_mean(speeds[ours]) / harmonic_mean(theirs)
        for name, speeds in races.items()
        for peer, theirs in speeds.items()
        if peer != ours
    }
    figure = Figure((7.5, 0.9 + 0.26 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10], ["1x", "2x", "5x", "10x"])
    axes.set(xlim=(0.8 * min(1, *ratios.values()), 1.4 * max(ratios.values())))
    axes.set(title="tpukit's speed over each peer's", ylim=(len(ratios) - 0.4, -0.6))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ours}):
        figure.savefig(path, metadata={"Date": None})

"""The README's chart: the median delay of each side, in each scenario."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.rig import Figures

_SCENARIOS = {
    "quiet": "One pod moves",
    "churn": "... while Services come and go",
    "storm": "... in a reload storm",
    "burst_50": "50 Services move",
    "burst_1000": "1,000 Services move",
}
_SIDES = {
    "stock": ("stock ingress-nginx", "#d55e00"),
    "endpointsync": ("with endpointsync", "#0072b2"),
    "floor": ("floor: a bare watcher and one request", "#999999"),
}


def draw(figures: Figures, file: Path) -> None:
    rows = [name for name in _SCENARIOS if name in figures]
    if not rows:
        return
    figure = Figure(figsize=(8, 1.2 + 0.62 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, (side, (label, colour)) in enumerate(_SIDES.items(), -1):
        values = {
            n: figures[name][side]["p50_ms"] for n, name in enumerate(rows) if side in figures[name]
        }
        if values:
            places = [n + offset * 0.28 for n in values]
            bars = axes.barh(places, list(values.values()), 0.26, label=label, color=colour)
            texts = [f"{v / 1000:.1f} s" if v >= 1000 else f"{v:.3g} ms" for v in values.values()]
            axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [_SCENARIOS[name] for name in rows])
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.set_xlim(1, axes.get_xlim()[1] * 2)
    axes.set_xlabel("From the write to the first request at the new pod (median ms, log scale)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "endpointsync"}):
        figure.savefig(file, metadata={"Date": None})

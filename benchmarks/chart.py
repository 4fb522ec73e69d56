"""The README's chart: the median delay of each side, in each scenario."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.rig import Figures

_SCENARIOS = {
    "quiet": "One pod moves",
    "storm": "... in a reload storm",
}
_SIDES = {
    "stock": ("stock ingress-nginx", "#d55e00"),
    "traefik": ("Traefik", "#e69f00"),
    "traefik_unthrottled": ("Traefik without its throttle", "#f0d58a"),
    "endpointsync": ("with endpointsync", "#0072b2"),
    "floor": ("floor: a bare watcher and one request", "#999999"),
}


def draw(figures: Figures, file: Path) -> None:
    sides = {name: [s for s in _SIDES if s in figures.get(name, ())] for name in _SCENARIOS}
    rows = [name for name in _SCENARIOS if sides[name]]
    if not rows:
        return
    places, middles, top = {}, [], 0
    for name in rows:
        places |= {(name, side): top + n for n, side in enumerate(sides[name])}
        middles.append(top + (len(sides[name]) - 1) / 2)
        top += len(sides[name]) + 1
    figure = Figure(figsize=(8, 1.2 + 0.16 * top), layout="constrained")
    axes = figure.subplots()
    for side, (label, colour) in _SIDES.items():
        values = {places[n, side]: figures[n][side]["p50_ms"] for n in rows if side in sides[n]}
        if values:
            bars = axes.barh(list(values), list(values.values()), 0.9, label=label, color=colour)
            texts = [f"{v / 1000:.1f} s" if v >= 1000 else f"{v:.3g} ms" for v in values.values()]
            axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set_yticks(middles, [_SCENARIOS[name] for name in rows])
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.set_xlim(1, axes.get_xlim()[1] * 2)
    axes.set_xlabel("From the write to the first request at the new pod (median ms, log scale)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "endpointsync"}):
        figure.savefig(file, metadata={"Date": None})

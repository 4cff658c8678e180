"""One chart: the speed-up of each case over its fastest baseline."""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from .report import GROUP_TITLES

STYLES = {
    "meets its target": {"color": "#0072b2", "marker": "o"},
    "misses its target": {"color": "#d55e00", "marker": "X"},
    "has no target": {"color": "#888888", "marker": "s"},
}


def draw_chart(results, path):
    bands = {}
    for result in sorted(results, key=lambda result: list(GROUP_TITLES).index(result.group)):
        if result.baselines:
            title = (
                GROUP_TITLES[result.group].split(" (")[0] + ", default threads" * result.is_threaded
            )
            bands.setdefault(title, []).append(result)
    points_by_style = {style: [] for style in STYLES}
    met_style, missed_style, no_target_style = STYLES
    for band, band_results in enumerate(bands.values()):
        offsets = np.linspace(-0.35, 0.35, len(band_results) + 2)[1:-1]
        for result, offset in zip(band_results, offsets, strict=True):
            style = no_target_style
            if result.margin is not None:
                style = met_style if result.margin >= 1 else missed_style
            points_by_style[style].append(
                (result.compute_speedup(result.fastest_baseline), band + offset)
            )

    figure = Figure(figsize=(8, 1.4 + 0.45 * len(bands)), layout="constrained")
    axes = figure.subplots()
    for style, points in points_by_style.items():
        if points:
            axes.scatter(*zip(*points, strict=True), s=24, label=f"case {style}", **STYLES[style])
    for band in range(0, len(bands), 2):
        axes.axhspan(band - 0.5, band + 0.5, color="#f3f3f3", zorder=0)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel(
        "Speed of quasisum over the fastest baseline (below 1×, the baseline is faster)"
    )
    axes.set_yticks(range(len(bands)), list(bands))
    axes.set_ylim(len(bands) - 0.5, -0.5)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)

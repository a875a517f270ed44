"""Draws the comparisons with the peers."""

import statistics

from matplotlib.figure import Figure

from tests.bench.harness import figure

OURS, LIMIT, PEER = "#1f62c9", "#c9ced6", "#7c8594"


def colour_of(name):
    if name.startswith("torchd"):
        return OURS
    return LIMIT if any(word in name for word in ("echo", "in-process", "copy")) else PEER


def draw(charts, file):
    rows = (len(charts) + 1) // 2
    page = Figure(figsize=(12, 2.9 * rows), layout="constrained")
    for place, (title, results) in enumerate(charts.items(), 1):
        axes = page.add_subplot(rows, 2, place)
        medians = [statistics.median(values) for values in results.values()]
        spread = [
            [median - min(values), max(values) - median]
            for median, values in zip(medians, results.values(), strict=True)
        ]
        bars = axes.barh(
            [name.split(", batches of")[0] for name in results],
            medians,
            xerr=list(zip(*spread, strict=True)),
            color=[colour_of(name) for name in results],
            error_kw={"linewidth": 0.8},
        )
        axes.bar_label(bars, [figure(median) for median in medians], padding=4, fontsize=9)
        better = "more" if "per second" in title else "less"
        axes.set_title(f"{title} ({better} is better)", loc="right", fontsize=10, weight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xticks([])
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    page.savefig(file, dpi=90)

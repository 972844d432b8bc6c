"""Grouped bars of the round trips: throughput, and speed-up."""

from pathlib import Path

import matplotlib.figure
import matplotlib.ticker

from streamq.bench import systems
from streamq.bench.data import ROUNDTRIP_BYTES
from streamq.bench.results import Figure, Run

_TRANSFER_QUEUE = "TransferQueue, default storage"
_COLOURS = {
    systems.IN_PLACE: "#9ecae1",
    systems.STREAMQ: "#08519c",
    systems.YUANRONG: "#1b9e77",
    systems.RAY: "#999999",
    systems.TRANSFER_QUEUE_YUANRONG: "#e6ab02",
    _TRANSFER_QUEUE: "#d95f02",
}
_GROUP_WIDTH = 0.86

Bars = dict[str, dict[str, float]]  # by system, then by size


def draw(run: Run, directory: Path) -> list[Path]:
    """The files written. The speed-up needs streamq and a peer."""
    times = _times_ms(run.figures)
    rates = {name: {size: ROUNDTRIP_BYTES[size] / ms / 1e3 for size, ms in own.items()} for name, own in times.items()}
    ours = times.get(systems.STREAMQ, {})
    speedups = {
        name: {size: ms / ours[size] for size, ms in own.items() if size in ours}
        for name, own in times.items()
        if ours and not name.startswith(systems.STREAMQ)
    }
    where = f"Put, then read. Medians on {run.hardware['cores']} cores: {run.hardware['cpu']}"
    charts = {
        "roundtrip-throughput.png": (rates, f"Round-trip throughput\n{where}", "MB/s (log scale)", True),
        "roundtrip-speedup.png": (speedups, f"streamq's speed-up over each peer\n{where}", "times as fast", False),
    }
    for name, (bars, title, unit, log) in charts.items():
        if bars:
            _chart(bars, title, unit, log).savefig(directory / name, dpi=110)
    return [directory / name for name, (bars, *_) in charts.items() if bars]


def _times_ms(figures: list[Figure]) -> Bars:
    """TransferQueue counts at the better of its settings."""
    times: Bars = {name: {} for name in _COLOURS}
    for figure in figures:
        name = _TRANSFER_QUEUE if figure.system in systems.BASELINES else figure.system
        if figure.workload == "roundtrip" and name in times:
            times[name][figure.case] = min(figure.value, times[name].get(figure.case, figure.value))
    return {name: own for name, own in times.items() if own}


def _chart(bars: Bars, title: str, unit: str, log: bool) -> matplotlib.figure.Figure:
    figure = matplotlib.figure.Figure(figsize=(9, 4.6), layout="constrained")
    axes, sizes, width = figure.subplots(), list(ROUNDTRIP_BYTES), _GROUP_WIDTH / len(bars)
    for index, (name, own) in enumerate(bars.items()):
        places = [sizes.index(size) + (index + 0.5) * width - _GROUP_WIDTH / 2 for size in own]
        drawn = axes.bar(places, list(own.values()), width, label=name.replace("`", ""), color=_COLOURS[name], log=log)
        labels = [
            f"{value:,.0f}" if value >= 100 or (log and value >= 10) else f"{value:.1f}" for value in own.values()
        ]
        axes.bar_label(drawn, labels, fontsize=8, rotation=90 if log else 0, padding=2)
    if not log:
        axes.axhline(1, color="black", linewidth=0.8, linestyle=":", zorder=0, label="as fast as streamq")
    axes.yaxis.set_major_formatter(matplotlib.ticker.StrMethodFormatter("{x:,g}"))
    axes.set_xticks(range(len(sizes)), sizes)
    axes.set_ylabel(unit)
    axes.set_title(title, loc="left", fontsize=11)
    axes.margins(x=0.01, y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure

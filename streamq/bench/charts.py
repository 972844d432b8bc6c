"""Grouped bars of the round trips, as throughput and as speed-up, and bars of the sample workloads."""

from pathlib import Path

import matplotlib.figure
import matplotlib.ticker

from streamq.bench import systems
from streamq.bench.data import ROUNDTRIP_BYTES
from streamq.bench.results import Figure, Run
from streamq.bench.workloads.samples import SPEED

_TRANSFER_QUEUE = "TransferQueue, default storage"
_COLOURS = {
    systems.IN_PLACE: "#9ecae1",
    systems.STREAMQ: "#08519c",
    systems.YUANRONG: "#1b9e77",
    systems.RAY: "#999999",
    systems.TRANSFER_QUEUE_YUANRONG: "#e6ab02",
    _TRANSFER_QUEUE: "#d95f02",
    systems.DROP_IN: "#4292c6",
    systems.COPIES: "#d9d9d9",
}
_GROUP_WIDTH = 0.86
_PANELS = {
    "vision": "An image for each group",
    "vision_distinct": "No two images equal",
    "experts": "Routed experts",
    "lists": "Long Python lists",
    "lone": "One put at a time",
}
_SAMPLE_ROWS = [
    systems.STREAMQ,
    systems.DROP_IN,
    _TRANSFER_QUEUE,
    systems.TRANSFER_QUEUE_YUANRONG,
    systems.RAY,
    systems.COPIES,
]

Bars = dict[str, dict[str, float]]  # by system, then by size


def draw(run: Run, directory: Path) -> list[Path]:
    """The files written."""
    return _draw_roundtrips(run, directory) + _draw_samples(run, directory / "samples.png")


def _draw_samples(run: Run, path: Path) -> list[Path]:
    """A panel for each workload, with the range of each system's rounds, and its speed-up over TransferQueue."""
    best: dict[str, dict[str, Figure]] = {}
    for figure in sorted(run.figures, key=lambda figure: figure.value):
        if figure.workload in _PANELS and figure.case == SPEED:
            best.setdefault(figure.workload, {})[_name(figure)] = figure
    if not best:
        return []
    names = [name for name in _SAMPLE_ROWS if any(name in own for own in best.values())]
    size = (2.4 + 2.1 * len(best), 1.5 + 0.36 * len(names))
    chart = matplotlib.figure.Figure(figsize=size, layout="constrained")
    panels = chart.subplots(1, len(best), sharey=True, squeeze=False)[0]
    for axes, workload in zip(panels, [name for name in _PANELS if name in best], strict=True):
        own = best[workload]
        # Plain copies of small samples are so fast that their bar would flatten the rest.
        own = own if workload not in ("lists", "lone") else {n: f for n, f in own.items() if n != systems.COPIES}
        for name, figure in own.items():
            spread = [[figure.value - figure.p10], [figure.p90 - figure.value]]
            bar = axes.barh(names.index(name), figure.value, color=_COLOURS[name], xerr=spread, error_kw={"lw": 0.7})
            compared = name.startswith(systems.STREAMQ) and _TRANSFER_QUEUE in own
            ratio = f" ({figure.value / own[_TRANSFER_QUEUE].value:.1f}x)" if compared else ""
            axes.bar_label(bar, [f"{figure.value:,.0f}{ratio}"], fontsize=8, padding=2)
        axes.set_title(_PANELS[workload], loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.75)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names, fontsize=9)
    panels[0].invert_yaxis()
    where = f"Medians and ranges on {run.hardware['cores']} cores: {run.hardware['cpu']}"
    chart.suptitle(f"Samples a second: put, read and freed\n{where}", x=0.01, ha="left", fontsize=11)
    chart.savefig(path, dpi=110)
    return [path]


def _name(figure: Figure) -> str:
    return _TRANSFER_QUEUE if figure.system in systems.BASELINES else figure.system


def _draw_roundtrips(run: Run, directory: Path) -> list[Path]:
    """The speed-up needs streamq and a peer."""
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
    times: Bars = {name: {} for name in _COLOURS if name != systems.COPIES}
    for figure in figures:
        name = _name(figure)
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

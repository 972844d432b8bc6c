"""The targets, and the Markdown form of a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from rich import box
from rich.table import Table

from streamq import terminal
from streamq.bench.results import Figure, Run
from streamq.bench.systems import (
    BASELINES,
    COPIES,
    DISK,
    DROP_IN,
    IN_PLACE,
    OTHER_PEERS,
    PER_FIELD,
    PINNED_COPY,
    RAW_SOCKET,
    STREAMQ,
    UNENCRYPTED,
)
from streamq.bench.workloads.samples import MEMORY, SPEED

_WRITERS = ["far", "near"]
_SIZES = ["32 KB", "100 KB", "250 KB", "1 MB", "10 MB", "40 MB"]
_SAMPLE_GOALS = {"vision": 6, "vision_distinct": 5, "experts": 8, "lists": 6, "far_vision": 10}
SPEEDUP_OVER_TRANSFER_QUEUE = {
    ("rollout", "48 KB samples"): 120,
    **{("roundtrip", size): 30 for size in _SIZES[:3]},
    ("roundtrip", "1 MB"): 20,
    **{("roundtrip", size): 6 for size in ["10 MB", "40 MB"]},
    **{("kv_roundtrip", size): 5 for size in _SIZES},
    ("kv_rollout", "48 KB samples"): 40,
    **{("backend", size): 1 for size in _SIZES},
    ("bulk", "288 MB"): 4,
    ("durable", "48 KB samples"): 10,
    **{(f"{at}_roundtrip", size): 10 for at in _WRITERS for size in ["32 KB", "100 KB", "250 KB"]},
    **{(f"{at}_roundtrip", "1 MB"): 7 for at in _WRITERS},
    **{(f"{at}_roundtrip", size): 3 for at in _WRITERS for size in ["10 MB", "40 MB"]},
    **{(f"{at}_rollout", "48 KB samples"): 20 for at in _WRITERS},
    **{(name, SPEED): goal for name, goal in _SAMPLE_GOALS.items()},
    ("lone", SPEED): 50,
}
DROP_IN_SPEEDUP = _SAMPLE_GOALS | {"lone": 25}
SPEEDUP_OVER_OTHER_PEERS = {**{f"roundtrip, {size}": 2.0 for size in _SIZES[:3]}, "roundtrip, 1 MB": 1.5}  # else 1
# The least speed-up over another row of the same case.
SPEEDUP_OVER_BASELINE = {
    **{("spill", case): (DISK, 0.7) for case in ["write", "read"]},
    ("h2d_stream", "10 MB"): (PINNED_COPY, 0.7),
    ("h2d_stream", "40 MB"): (PINNED_COPY, 0.85),
    ("h2d", "rollout batch"): (PER_FIELD, 5),
    **{(f"{at}_read", size): (RAW_SOCKET, 0.7) for at in _WRITERS for size in ["10 MB", "40 MB"]},
}
# What streamq's figure must stay under.
CEILINGS = {
    ("far_read", "32 KB"): 1,
    ("backlog", "memory at 1,000,000"): 600,
    ("spill", "peak memory"): 256 + 150,
    ("prefetch", "waiting"): 5,
    ("checkpoint", "longest put"): 50,
    ("grouped_rollout", "token spread"): 2,
    ("vision", MEMORY): 20,
    ("experts", MEMORY): 55,
}
# Bounds on one of streamq's cases over another: (workload, case, other case, least, most).
RATIOS: list[tuple[str, str, str, float | None, Any]] = [
    ("backlog", "put at 1,000,000", "put at 1,000", None, 1.5),
    ("backlog", "batch at 1,000,000", "batch at 1,000", None, 1.5),
    ("grouped_rollout", "grouped", "plain", 0.85, None),
    ("grouped_backlog", "batch at 1,000,000", "batch at 1,000", None, 1.5),
]


class Target(msgspec.Struct):
    name: str
    goal: str
    measured: float
    met: bool


def speedup(ours: Figure, theirs: Figure) -> float:
    return ours.value / theirs.value if ours.unit.endswith("/s") else theirs.value / ours.value


def targets(figures: list[Figure]) -> list[Target]:
    """The targets whose figures were measured in this run. A peer counts at its best setting for each case."""
    cases: dict[tuple[str, str], dict[str, Figure]] = {}
    for figure in figures:
        cases.setdefault((figure.workload, figure.case), {})[figure.system] = figure
    ours = {key: case[STREAMQ] for key, case in cases.items() if STREAMQ in case}
    compared = [target for case in cases.values() if STREAMQ in case for target in _peer_targets(case)]
    crowds = [
        Target(f"crowd: {f.system}: {f.case}, {f.unit}", "under 40", f.value, f.value < 40)
        for f in figures
        if (f.workload, f.unit) == ("crowd", "µs/sample") and "no store" not in f.system
    ]
    return compared + list(_own_targets(ours)) + crowds


def _peer_targets(case: dict[str, Figure]) -> Iterator[Target]:
    ours = case[STREAMQ]
    name = f"{ours.workload}, {ours.case}"
    goal = SPEEDUP_OVER_TRANSFER_QUEUE.get((ours.workload, ours.case))
    if goal and (ratios := [speedup(ours, case[peer]) for peer in BASELINES if peer in case]):
        ratio = min(ratios)
        yield Target(f"{name}: speed-up over TransferQueue's default storage", f"at least {goal}", ratio, ratio >= goal)
    if DROP_IN in case and (ratios := [speedup(case[DROP_IN], case[peer]) for peer in BASELINES if peer in case]):
        ratio, goal = min(ratios), DROP_IN_SPEEDUP.get(ours.workload)
        if goal and ours.case == SPEED:
            yield Target(f"{name}: the drop-in's speed-up over the same", f"at least {goal}", ratio, ratio >= goal)
    if others := [(speedup(ours, case[peer]), peer) for peer in OTHER_PEERS if peer in case]:
        (ratio, peer), lead = min(others), SPEEDUP_OVER_OTHER_PEERS.get(name, 1)
        yield Target(f"{name}: speed-up over the fastest other peer ({peer})", f"over {lead:g}", ratio, ratio > lead)
    baseline, least = SPEEDUP_OVER_BASELINE.get((ours.workload, ours.case), (None, 0))
    if baseline in case:
        ratio = speedup(ours, case[baseline])
        yield Target(f"{name}: speed relative to {baseline}", f"at least {least}", ratio, ratio >= least)
    if baseline == RAW_SOCKET and baseline in case and UNENCRYPTED in case:
        ratio = speedup(case[UNENCRYPTED], case[baseline])
        yield Target(f"{name}, unencrypted: speed relative to {baseline}", "at least 0.9", ratio, ratio >= 0.9)
    if name in ("roundtrip, 10 MB", "roundtrip, 40 MB") and COPIES in case:
        ratio = ours.value / case[COPIES].value
        yield Target(f"{name}: time relative to {COPIES}", "at most 1.2", ratio, ratio <= 1.2)
    peers = [case[peer] for peer in BASELINES if peer in case]
    if name in ("roundtrip, 10 MB", "roundtrip, 40 MB") and peers and IN_PLACE in case:
        ratio = min(speedup(case[IN_PLACE], peer) for peer in peers)
        yield Target(
            f"{name}, in place: speed-up over TransferQueue's default storage", "at least 28", ratio, ratio >= 28
        )


def _own_targets(ours: dict[tuple[str, str], Figure]) -> Iterator[Target]:
    for workload, case, other, least, most in RATIOS:
        if (workload, case) in ours and (workload, other) in ours:
            ratio = ours[workload, case].value / ours[workload, other].value
            goal, met = (f"at least {least}", ratio >= least) if least else (f"at most {most}", ratio <= most)
            yield Target(f"{workload}: {case} relative to {other}", goal, ratio, met)
    for key, ceiling in CEILINGS.items():
        if figure := ours.get(key):
            yield Target(f"{', '.join(key)}, {figure.unit}", f"under {ceiling}", figure.value, figure.value < ceiling)


def publish(run: Run, json: Path | None) -> None:
    print(markdown(run))
    if json:
        document = {**msgspec.structs.asdict(run), "targets": targets(run.figures)}
        json.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def markdown(run: Run) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in run.versions.items())
    sections = [
        f"{run.hardware['cpu']}, {run.hardware['cores']} cores, {run.hardware['memory_bytes'] / 2**30:.0f} GiB; "
        f"{versions}. {'Quick' if run.settings.quick else 'Full'} run of {run.elapsed_s:.0f} s. "
        "Medians, [10th to 90th percentile], and (how many times better streamq is)."
    ]
    for workload in dict.fromkeys(figure.workload for figure in run.figures):
        figures = [figure for figure in run.figures if figure.workload == workload]
        sections.append(_workload_table(figures))
        notes = dict.fromkeys(f"{f.system}: {f.note}." for f in figures if f.note and f.system.startswith(STREAMQ))
        sections += filter(None, [run.methods.get(workload), " ".join(notes)])
    for reason in dict.fromkeys(run.left_out.values()):
        sections.append(
            f"Left out, as {reason}: {', '.join(name for name, why in run.left_out.items() if why == reason)}."
        )
    if checked := targets(run.figures):
        rows = [[t.name, t.goal, _number(t.measured), "met" if t.met else "**missed**"] for t in checked]
        sections.append(_table(["Target", "Goal", "Measured", "Result"], rows))
    sections += [f"**{system} failed**\n\n```\n{reason}\n```" for system, reason in run.failures.items()]
    return "\n\n".join(sections)


def _workload_table(figures: list[Figure]) -> str:
    workload = figures[0].workload
    by_system: dict[str, dict[str, Figure]] = {}
    for figure in figures:
        by_system.setdefault(figure.system, {})[figure.case] = figure
    cases = list(dict.fromkeys(figure.case for figure in figures))
    ours = by_system.get(STREAMQ, {})
    if len({figure.unit for figure in figures}) > 1:
        rows = [[f.system, f.case, _cell(f, ours.get(f.case)), f.unit] for f in figures]
        rows.sort(key=lambda row: cases.index(row[1]))
        return _table([workload, "Case", "Measured", "Unit"], rows)
    rows = [[system, *(_cell(own.get(case), ours.get(case)) for case in cases)] for system, own in by_system.items()]
    return _table([f"{workload}, {figures[0].unit}", *cases], rows)


def _cell(figure: Figure | None, ours: Figure | None) -> str:
    if figure is None:
        return ""
    ratio = f" ({_number(speedup(ours, figure))}x)" if ours and not figure.system.startswith(STREAMQ) else ""
    spread = f" [{_number(figure.p10)} to {_number(figure.p90)}]" if figure.repeats > 1 else ""
    return _number(figure.value) + spread + ratio


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    table, console = Table(*header, box=box.MARKDOWN), terminal.console(plain=True)
    for row in rows:
        table.add_row(*row)
    with console.capture() as capture:
        console.print(table)
    return capture.get().strip()

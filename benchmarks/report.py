"""The targets, and the Markdown form of a run."""

from collections.abc import Iterator

import msgspec

from benchmarks.results import Figure, Run
from benchmarks.systems import BASELINES, COPIES, OTHER_PEERS, STREAMQ

SPEEDUP_OVER_TRANSFER_QUEUE = {
    ("rollout", "48 KB samples"): 30,
    **{("roundtrip", size): 8 for size in ["32 KB", "100 KB", "250 KB", "1 MB"]},
    **{("roundtrip", size): 6 for size in ["10 MB", "40 MB"]},
    ("bulk", "288 MB"): 4,
}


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
    backlog = {f.case: f.value for f in figures if f.workload == "backlog" and f.system == STREAMQ}
    compared = [target for case in cases.values() if STREAMQ in case for target in _peer_targets(case)]
    return compared + list(_backlog_targets(backlog))


def _peer_targets(case: dict[str, Figure]) -> Iterator[Target]:
    ours = case[STREAMQ]
    name = f"{ours.workload}, {ours.case}"
    goal = SPEEDUP_OVER_TRANSFER_QUEUE.get((ours.workload, ours.case))
    if goal and (ratios := [speedup(ours, case[peer]) for peer in BASELINES if peer in case]):
        ratio = min(ratios)
        yield Target(f"{name}: speed-up over TransferQueue's default storage", f"at least {goal}", ratio, ratio >= goal)
    if others := [(speedup(ours, case[peer]), peer) for peer in OTHER_PEERS if peer in case]:
        ratio, peer = min(others)
        yield Target(f"{name}: speed-up over the fastest other peer ({peer})", "over 1", ratio, ratio > 1)
    if name == "roundtrip, 40 MB" and COPIES in case:
        ratio = ours.value / case[COPIES].value
        yield Target(f"{name}: time relative to {COPIES}", "at most 1.5", ratio, ratio <= 1.5)


def _backlog_targets(values: dict[str, float]) -> Iterator[Target]:
    if "memory at 1,000,000" not in values:
        return
    for operation in ["put", "batch"]:
        ratio = values[f"{operation} at 1,000,000"] / values[f"{operation} at 1,000"]
        yield Target(f"backlog: a {operation} at 1,000,000 relative to 1,000", "at most 1.5", ratio, ratio <= 1.5)
    size = values["memory at 1,000,000"]
    yield Target("backlog: bytes of engine memory per waiting sample", "under 600", size, size < 600)


def markdown(run: Run) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in run.versions.items())
    sections = [
        f"{run.hardware['cpu']}, {run.hardware['cores']} cores, {run.hardware['memory_bytes'] / 2**30:.0f} GiB; "
        f"{versions}. {'Quick' if run.quick else 'Full'} run of {run.elapsed_s:.0f} s. "
        "Medians; in brackets, how many times faster streamq is."
    ]
    for workload in dict.fromkeys(figure.workload for figure in run.figures):
        sections.append(_workload_table([figure for figure in run.figures if figure.workload == workload]))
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
    if len({figure.unit for figure in figures}) > 1:
        rows = [[f.system, f.case, f"{_number(f.value)} {f.unit}"] for f in figures]
        return _table([workload, "Case", "Measured"], rows)
    ours = by_system.get(STREAMQ, {})
    rows = [[system, *(_cell(own.get(case), ours.get(case)) for case in cases)] for system, own in by_system.items()]
    return _table([f"{workload}, {figures[0].unit}", *cases], rows)


def _cell(figure: Figure | None, ours: Figure | None) -> str:
    if figure is None:
        return ""
    ratio = f" ({_number(speedup(ours, figure))}x)" if ours and not figure.system.startswith(STREAMQ) else ""
    return _number(figure.value) + ratio


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])

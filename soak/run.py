"""Rounds of faults. After each, the cluster must heal, every worker must move, and every sample so far must arrive."""

import contextlib
import select
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TextIO

from soak.faults import Fault, rounds
from soak.growth import Growth
from soak.plan import JOB, STREAMS, Violation
from soak.processes import Process
from soak.rig import JOB_ROLES, Rig

_TICK_S = 0.05
_READING_EVERY_S = 1.0


class _Violated(Exception):
    """There is no point in going on."""


class Run:
    def __init__(self, rig: Rig, timeline: TextIO) -> None:
        self._rig, self._checker, self._settings = rig, rig.checker, rig.settings
        self._timeline = timeline
        self._growth = Growth()
        self._faults: Counter[str] = Counter()
        self._start = self._settled = self._checker.mark()
        self._may_end: set[str] = {"finisher"}
        self._read_at = self._slowest_recovery_s = 0.0
        self._round: list[Fault] = []
        self._failed_drains = 0
        self._spilled: dict[int, int] = {}  # bytes, by the node's process

    def run(self) -> dict[str, Any]:
        with contextlib.suppress(_Violated):
            self._rig.start_nodes()
            self._require(lambda: self._unhealed(0.0))
            self._rig.start_workers()
            self._torment()
            self._drain()
        self._checker.violations += [*self._growth.violations(), *self._tracebacks()]
        return self._summary()

    def _torment(self) -> None:
        started, settings = self._rig.started_at, self._settings
        end = started + 60 * settings.minutes
        self._require(lambda: self._idlers(0))
        for faults in rounds(self._rig) if settings.faults_per_minute else ():
            self._idle_until(min(end, started + 60 * self._faults.total() / settings.faults_per_minute))
            if time.monotonic() >= end:
                break
            if self._checker.violations:
                raise _Violated
            self._inflict(faults)
            self._recover()
        self._idle_until(end)

    def _inflict(self, faults: list[Fault]) -> None:
        began, active, self._round = time.monotonic(), list[Fault](), faults
        moments = [(fault.after_s + lasted_s, fault) for fault in faults for lasted_s in (0, fault.lasts_s)]
        for offset_s, fault in sorted(moments, key=lambda moment: moment[0]):
            while time.monotonic() < began + offset_s:
                self._step()
                for each in active:
                    each.sustain()
            if fault in active:
                active.remove(fault)
                fault.heal()
                self._note(f"healed {fault.target}")
            else:
                active.append(fault)
                fault.inject()
                self._faults[fault.kind] += 1
                self._note(f"{fault.kind} {fault.target}")

    def _recover(self) -> None:
        self._require(lambda: [f"{each.name} does not stop" for each in self._rig.processes if each.draining])
        healed_at, checker = time.monotonic(), self._checker
        self._require(lambda: self._unhealed(healed_at))
        checker.progressed.clear()
        begun = checker.job.count
        self._require(lambda: self._idlers(begun))
        mark = checker.mark()
        self._wait(lambda: sum(map(len, [*checker.owed(self._settled, mark).values(), checker.job.owed(begun)])))
        self._slowest_recovery_s = max(self._slowest_recovery_s, time.monotonic() - healed_at)
        self._audit(self._settled, mark)
        checker.job.audit(begun)
        self._settled = mark
        so_far = f"{sum(mark.values()):,} samples, {checker.job.counts['steps']:,} steps"
        self._note(f"recovered, with {so_far} and {self._faults.total()} faults so far")

    def _drain(self) -> None:
        self._stop("producer", "rollout")
        self._may_end |= {"consumer", "reward", "rank"}
        self._checker.job.finishing()
        self._rig.finish_streams()
        self._await_end("does not reach the end", "consumer", "reward", "rank")
        self._stop("driver")
        self._audit(self._start, self._checker.mark())
        self._checker.job.conclude(self._stats()["streams"][JOB]["tasks"]["train"])
        if left := self._wait(self._leftovers):
            self._checker.violations.append(Violation("leak", "; ".join(left)))

    def _stop(self, *roles: str) -> None:
        self._may_end.update(roles)
        for process in self._rig.having(*roles):
            process.signal(signal.SIGTERM)
        self._await_end("does not stop", *roles)

    def _await_end(self, complaint: str, *roles: str) -> None:
        self._require(lambda: [f"{each.name} {complaint}" for each in self._rig.having(*roles) if each.pid])

    def _audit(self, since: dict[str, int], until: dict[str, int]) -> None:
        now = time.monotonic()
        self._require(lambda: self._unhealed(now))
        self._checker.audit(since, until)

    # What is still wrong.

    def _unhealed(self, since: float) -> list[str]:
        return [] if self._checker.whole_at > since else ["the cluster lacks a node or a copy"]

    def _idlers(self, job_samples: int) -> list[str]:
        workers = {(worker.name, stream) for worker in self._rig.having("producer", "consumer") for stream in STREAMS}
        idle = sorted(workers - self._checker.progressed)
        return [f"{name} does nothing on stream {stream}" for name, stream in idle] + self._checker.job.idlers(
            job_samples
        )

    def _leftovers(self) -> list[str]:
        stats = self._stats()
        left = {f"samples in stream {name}": stream["samples"] for name, stream in stats["streams"].items()}
        left["samples that pace counts"] = stats["streams"][JOB]["samples_being_made"]
        left |= {f"samples held by {name}": task["held"] for name, task in stats["streams"][JOB]["tasks"].items()}
        for name, node in stats["cluster"]["nodes"].items():
            left[f"bytes in the memory of {name}"] = node["memory"]["used_bytes"]
            left[f"bytes spilled on {name}"] = node["spill"]["used_bytes"]
        return [f"{count} {what}" for what, count in left.items() if count]

    def _tracebacks(self) -> list[Violation]:
        return [Violation("traceback", f"in {log}") for log in self._rig.logs if b"Traceback (most" in log.read_bytes()]

    # Waiting.

    def _require(self, complaints: Callable[[], list[str]]) -> None:
        if unmet := self._wait(complaints):
            self._checker.violations.append(Violation("hang", f"for {self._settings.patience:g} s, {'; '.join(unmet)}"))
            for worker in self._rig.having("producer", "consumer", *JOB_ROLES):
                worker.signal(signal.SIGUSR1)  # its threads' stacks go to its log
            self._idle_until(time.monotonic() + 1)
            raise _Violated

    def _wait(self, complaints: Callable[[], Any]) -> Any:
        """Until there are none, or they have stayed the same for too long."""
        seen: set[str] = set()
        deadline = 0.0
        while unmet := complaints():
            if repr(unmet) not in seen:
                seen.add(repr(unmet))
                deadline = time.monotonic() + self._settings.patience
            if time.monotonic() > deadline:
                break
            self._step()
        return unmet

    def _idle_until(self, moment: float) -> None:
        while time.monotonic() < moment:
            self._step()

    def _step(self) -> None:
        rig, deadline = self._rig, time.monotonic() + _TICK_S
        while (left_s := deadline - time.monotonic()) > 0 and select.select([rig.line.receiver], [], [], left_s)[0]:
            rig.hear()
            time.sleep(0.005)  # events are cheaper in bunches
        for process in rig.processes:
            if (status := process.reap()) in (0, 1) and process.draining:
                self._drained(process, wholly=not status)
            elif status is not None and (status or process.role not in self._may_end):
                self._checker.violations.append(
                    Violation("crash", f"{process.name} ended with {status}: {process.log}")
                )
                raise _Violated
        if deadline > self._read_at:
            self._read_at = deadline + _READING_EVERY_S
            for process in rig.processes:
                if process.pid is not None:
                    self._growth.read(process.name, process.pid)
            for node in self._stats()["cluster"]["nodes"].values() if self._checker.observed else ():
                self._spilled[node["pid"]] = max(self._spilled.get(node["pid"], 0), node["spill"]["written_bytes"])

    def _drained(self, store: Process, *, wholly: bool) -> None:
        self._note(f"{store.name} has stopped, and handed over {'all' if wholly else 'only some'}")
        if not wholly:
            self._failed_drains += 1
            self._rig.ended(store)
            if not any(fault.kind == "kill-catalog" for fault in self._round):
                self._checker.violations.append(Violation("failed drain", f"{store.name}: {store.log}"))
        store.draining = False
        self._rig.start(store)

    def _stats(self) -> dict[str, Any]:
        assert self._checker.observed is not None
        return self._checker.observed.stats

    def _note(self, text: str) -> None:
        print(time.strftime("%H:%M:%S"), text, file=self._timeline, flush=True)

    def _summary(self) -> dict[str, Any]:
        checker, streams = self._checker, self._checker.totals()
        return {
            "settings": vars(self._settings),
            "seconds": round(time.monotonic() - self._rig.started_at, 1),
            "samples": sum(totals["put"] for totals in streams.values()),
            "bytes": checker.nbytes,
            "spilled_bytes": sum(self._spilled.values()),
            "streams": streams,
            "job": checker.job.totals(),
            "redelivered": checker.redelivered,
            "faults": dict(sorted(self._faults.items())),
            "failed_drains": self._failed_drains,
            "errors": dict(checker.errors.most_common()),
            "slowest_recovery_s": round(self._slowest_recovery_s, 1),
            "processes": {
                name: {"readings": readings, "early": early._asdict(), "late": late._asdict()}
                for name, readings, early, late in self._growth.trends()
            },
            "violations": [violation._asdict() for violation in checker.violations],
            "last_stats": checker.observed and checker.observed.stats,
        }

"""The processes of a simulated job. Each is a generator that yields whether it did anything.

An episode's chunks have the number of their attempt as their value, but for the first, a prompt, which has 0 in every
attempt. A stage's field has the attempt that the stage read.
"""

import contextlib
from collections import Counter

from streamq.errors import Repeated, SampleNotFound, SchemaError, StreamClosed
from streamq.protocol import messages as p
from tests.simulation.engine import CALL, STREAM


class Raised(Exception):
    pass


class Producer:
    def __init__(self, job):
        self.job, self.engine, self.random = job, job.engine, job.random
        self.peers = [peer := next(job.engine.peers)]
        self._peer, self._permit, self._version = peer, None, 0

    def run(self):
        job, size = self.job, self.job.group_size
        with contextlib.suppress(StreamClosed):
            while True:
                if job.appends and job.fault("resumes", 4):
                    yield from self._resume()
                prompt = job.next_prompt()
                keys = [f"{prompt}-{member}" for member in range(size)]
                for some in [[key] for key in keys] if job.paces_each else [keys]:
                    yield from self._block(some, {"g": str(prompt)})

    def _block(self, keys, tags):
        job, engine, mail = self.job, self.engine, self.engine.mail[self._peer]
        engine.ask(p.Pace(id := next(engine.peers), STREAM, None, len(keys)), self._peer)
        while not mail:
            yield False
        if isinstance(answer := mail.popleft(), p.Failure):
            raise answer.error()
        self._permit, self._version, failed = id, answer.value, False
        job.made += len(keys)
        try:
            yield True
            for key in keys:
                yield from self._episode(key, tags)
        except Raised:
            failed = True
        engine.ask(p.Withdraw(id, failed), self._peer)
        self._permit = None

    def _episode(self, key, tags):
        job, attempt = self.job, next(self.engine.peers)
        if job.fault("raises"):
            raise Raised
        with contextlib.suppress(SampleNotFound):  # every task has dropped it
            if job.fault("mark_failed"):
                self._write(key, None, None, tags, p.Edit(failure="no"))
            elif not job.appends:
                self._write(key, "x", attempt, tags, None)
            else:
                yield from self._turns(key, tags, attempt)
        yield True

    def _turns(self, key, tags, attempt):
        """It may be a second attempt, and need not know it."""
        job, values = self.job, [0, *[attempt] * self.random.randint(1, 2)]
        offsets = self.random.random() < 0.5
        for restart in self.random.random() < 0.3, True:
            try:
                for turn, value in enumerate(values):
                    last = turn == len(values) - 1
                    self._append(key, value, turn if offsets else None, tags, restart=restart and not turn, seal=last)
                    if not last:
                        yield True
                        if job.fault("raises"):
                            raise Raised
                        if job.fault("stops in silence", 0.3):
                            job.silent = True
                            return
                return
            except SchemaError:
                job.counts["appends refused"] += 1

    def _resume(self):
        for key, tags in list(self.engine.ask(p.ListAbandoned(CALL, STREAM)).tags.items())[:2]:
            with contextlib.suppress(SampleNotFound, SchemaError):
                values = self.engine.get(self._peer, key, "x")
                yield True
                self._append(key, values[-1] or next(self.engine.peers), len(values), tags, seal=True)
                self.job.counts["episodes resumed"] += 1

    def _append(self, key, value, offset, tags, *, restart=False, seal=False):
        edit = p.Edit({"x": p.Chunk(offset, 1, "t")}, ["x"] if seal else None, restart=["x"] if restart else None)
        try:
            self._write(key, "x", value, tags, edit)
        except Repeated:
            edit.same = self.engine.get(self._peer, key, "x")[offset] == value
            self._write(key, "x", value, tags, edit)

    def _write(self, key, field, value, tags, edit):
        length = 1 if edit else self.random.choice([1, 2, 4])
        options = {"length": length, "tags": tags, "version": self._version, "edit": edit, "permit": self._permit}
        self.engine.write(self._peer, [key], field, [value], **options)


class Consumers:
    """One consumer, or the ranks of a trainer, which go in step as if they met in a collective."""

    def __init__(self, job, options, ranks=None):
        self.job, self.engine, self.options = job, job.engine, options
        self.peers = [next(job.engine.peers) for _ in range(ranks or 1)]
        for rank, peer in enumerate(self.peers):
            seat = {"rank": rank, "world_size": ranks} if ranks else {}
            self.engine.ask(p.Consume(CALL, STREAM, p.ConsumeOptions(**options, **seat, on_incomplete="drop")), peer)

    def run(self):
        while True:
            shares = []
            for peer in self.peers:
                shares.append((yield from self._next(peer)))
            if shares[0] is None:
                assert not any(shares)
                return
            assert len({type(share) for share in shares}) == 1, "the ranks raise a loss together"
            if not isinstance(shares[0], p.Lost):
                yield from self.work(shares)

    def ack(self, shares):
        for peer, (plan, _) in zip(self.peers, shares, strict=True):
            self.engine.ask(p.Settle(CALL, plan.id, "ack"), peer)

    def _next(self, peer):
        engine, mail, waiting = self.engine, self.engine.mail[peer], False
        while True:
            for revoke in [message for message in mail if type(message) is p.Revoke]:
                mail.remove(revoke)
                for message in [message for message in mail if _lease(message) == revoke.lease]:
                    mail.remove(message)
                    engine.ask(p.Settle(CALL, revoke.lease, "retry"), peer)
                waiting = False
            if not mail:
                if not waiting:
                    engine.ask(p.Want(waiting := True), peer)
                yield bool(mail)
            elif type(mail[0]) is p.End:
                assert (failure := mail.popleft().failure) is None, failure
                return None
            elif type(mail[0]) is not p.Revoke:
                lease, waiting = _lease(message := mail.popleft()), False
                if engine.ask(p.Confirm(CALL, lease), peer):
                    engine.ask(p.Take(lease), peer)
                    return message
                engine.ask(p.Settle(CALL, lease, "retry"), peer)


def _lease(message):
    return message[0].id if type(message) is tuple else message.lease if type(message) is p.Lost else None


class Stage(Consumers):
    """It writes the field of its task's name."""

    def work(self, shares):
        job, ((plan, rows),), (peer,) = self.job, shares, self.peers
        values = {key: row["x"][-1] for key, row in zip(plan.keys, rows, strict=True)}
        yield True
        if self.options["task"] == job.filter and job.random.random() < 0.3 and job.may_filter():
            unwanted = job.random.choice(plan.keys)
            self.engine.ask(p.Dismiss(CALL, STREAM, [unwanted], "filtered"), peer)
            job.filtered.add(values.pop(unwanted))
        if values and job.fault("stage rejects", 2):
            self.engine.ask(p.Reject(CALL, plan.id, [values.popitem()[0]]), peer)
            held = self.engine.stream.table.samples
            values = {key: value for key, value in values.items() if key in held}  # a group is rejected whole
        if values:
            self.engine.write(peer, list(values), self.options["task"], list(values.values()))
        yield True
        self.ack(shares)


class Trainer(Consumers):
    def work(self, shares):
        job, version = self.job, self.engine.stream.table.version
        assert len({plan.step for plan, _ in shares}) == 1
        is_first_time, job.last_step = shares[0][0].step is None or shares[0][0].step > job.last_step, shares[0][0].step
        job.last_step = job.last_step or 0
        attempts = []
        for plan, rows in shares:
            for row in rows:
                (attempt,) = {value for values in row.values() for value in values} - {0}  # or it is a splice
                attempts.append(attempt)
            if self.options.get("group_policy", "partial") != "partial":
                assert not any(size % job.group_size for size in Counter(tags["g"] for tags in plan.tags).values())
            if plan.step is None:
                assert all(seen >= version - self.options["max_staleness"] for seen in plan.versions)
        assert job.filtered.isdisjoint(attempts) and job.trained.isdisjoint(attempts)
        is_whole = self.options.get("group_policy") != "partial" and "batch_size" in self.options
        if is_whole and is_first_time and not self.engine.stream.table.closed:
            assert len(attempts) == self.options["batch_size"]
        yield True
        self.ack(shares)
        job.trained.update(attempts)
        job.counts["steps"] += 1
        if not job.counts["steps"] % job.accumulation:
            self.engine.ask(p.Advance(CALL, STREAM, version + 1), self.peers[0])
        yield True

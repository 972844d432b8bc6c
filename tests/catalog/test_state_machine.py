"""Seeded runs of writes, consumers and faults. Then the faults stop, and everything must drain."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from random import Random

import pytest

from streamq.errors import LeaseExpired
from streamq.protocol import messages as p
from streamq.protocol.consume_options import checked, has_ranks
from streamq.units.format import BLOB
from tests.catalog.driver import CALL, STREAM
from tests.catalog.model import Model

GROUPS = {"group_by": "g", "group_size": 3, "batch_size": 6}
TOKENS = {"max_tokens": 40, "length_field": "x"}
OPTIONS = {
    "plain": {"batch_size": 4},
    "drop_last": {"batch_size": 4, "drop_last": True},
    "groups raise": GROUPS,
    "groups drop": GROUPS | {"group_policy": "drop", "group_deadline": 20},
    "groups partial": GROUPS | {"group_policy": "partial", "group_deadline": 20},
    "tokens": TOKENS,
    "tokens ranks": TOKENS | {"world_size": 2},
    "staleness": {"batch_size": 4, "max_staleness": 1},
    "ranks": {"batch_size": 4, "world_size": 2, "replica_size": 2},
    "groups ranks staleness": GROUPS | {"world_size": 2, "max_staleness": 1, "group_deadline": 30, "length_field": "x"},
    "local": GROUPS | {"selector": "local", "world_size": 2, "group_policy": "drop"},
    "uniform": {"batch_size": 3, "selector": "uniform", "seed": 1, "max_uses": 3, "capacity": 8},
    "priority": {"batch_size": 3, "selector": "priority", "seed": 1, "max_uses": 2, "max_staleness": 2},
    "everything": GROUPS
    | TOKENS
    | {"group_policy": "partial", "group_deadline": 20, "world_size": 2, "replica_size": 2, "max_staleness": 2}
    | {"selector": "priority", "seed": 2, "max_uses": 2, "capacity": 12},
}


@dataclass(eq=False)
class Trainer:
    """A client of one consumer."""

    options: p.ConsumeOptions
    consumer: object = None
    inbox: list = field(default_factory=list)
    held: list = field(default_factory=list)
    next_step: int = 0
    alarm: int = 0
    past: set = field(default_factory=set)  # steps and alarms that only a restart of the whole job may bring back
    had: set = field(default_factory=set)  # steps
    ended: bool = False


class Run:
    def __init__(self, seed, options):
        self.random = Random(f"{seed} {options}")
        self.model = Model(["other", "train"], self.on_plan, self.on_notice, self.random.choice([None, 3]))
        common = {"on_incomplete": "drop", "lease_timeout": 50, "slots": 4}
        self.trainers = [Trainer(checked(p.ConsumeOptions(fields=["y"], task="other", batch_size=5, **common)))]
        seats = [
            {},
            {},
            {"prefetch": 0} | ({"batch_size": 2 * options["batch_size"]} if "batch_size" in options else {}),
        ]
        if "world_size" in options:
            ranks, replicas = range(options["world_size"]), range(options.get("replica_size", 1))
            seats = [{"rank": r} | ({"replica_rank": i} if len(replicas) > 1 else {}) for r in ranks for i in replicas]
        for seat in seats:
            fields = ["y"] if seat.get("replica_rank") else ["x", "y"]
            self.trainers.append(
                Trainer(checked(p.ConsumeOptions(fields=fields, task="train", **common, **options | seat)))
            )
        self.options = self.trainers[-1].options
        self.keys, self.version = count(), 0
        self.pinned = {}  # step and rank, to the serials that were taken
        self.acks = Counter()
        self.raised = {}  # by alarm: the step that it came before, and who raised it

    # What the catalog sends.

    def on_plan(self, peer, plan, lives):
        trainer = next(trainer for trainer in self.trainers if trainer.consumer and trainer.consumer.peer == peer)
        options, first_time = trainer.options, all(step != plan.step for step, _ in self.pinned)
        assert all(life.has(options.fields) for life in lives)
        assert len(lives) <= (options.batch_size or len(lives)) and (lives or plan.step is not None)
        groups = Counter(life.tags["g"] if options.group_by else life.serial for life in lives)
        if options.group_by and options.group_policy != "partial":
            assert all(size % options.group_size == 0 for size in groups.values())
        if plan.step is None:
            assert not any(life.failed for life in lives)
            if options.max_tokens and len(groups) > 1:
                assert sum(life.length("x") for life in lives) <= options.max_tokens
            if options.drop_last:
                assert len(lives) == options.batch_size
        elif not first_time and (plan.step, options.rank) in self.pinned:
            assert {life.serial for life in lives} <= self.pinned[plan.step, options.rank]
        assert ("step", plan.step) not in trainer.past
        if options.task == "other":
            self.check_order(lives)
        trainer.inbox.append((plan.id, plan.step, lives))

    def check_order(self, lives):
        """Nothing that became ready earlier is still waiting."""
        times = [life.written_at["y"] for life in lives]
        assert times == sorted(times)
        task = self.model.stream.tasks["other"]
        assert all(self.model.lives[sample.key].written_at["y"] > times[-1] for sample in task.backlog.ready)

    def on_notice(self, peer, notice):
        trainer = next(trainer for trainer in self.trainers if trainer.consumer and trainer.consumer.peer == peer)
        if isinstance(notice, p.Lost):
            assert ("alarm", notice.alarm) not in trainer.past
            trainer.inbox.append((notice.lease, notice.alarm, None))
            trainer.ended = False
        elif isinstance(notice, p.End):
            assert notice.failure is None
            trainer.ended = True

    # What trainers do.

    def join(self, trainer, resumed=None):
        trainer.inbox, trainer.ended = [], False
        trainer.consumer = self.model.join(trainer.options, resumed, trainer.options.rank)

    def crash(self, trainer):
        trainer.consumer.leave()
        self.forget(trainer)

    def forget(self, trainer):
        trainer.consumer, trainer.inbox, trainer.held, trainer.next_step, trainer.alarm = None, [], [], 0, 0
        if not any(other.consumer for other in self.trainers[1:]):
            for other in self.trainers[1:]:
                other.past.clear()

    def take(self, trainer):
        options = trainer.options
        if not trainer.inbox:
            trainer.consumer.want(True)
            return
        id, step, lives = trainer.inbox.pop(0)
        if not trainer.consumer.confirm(id):
            trainer.consumer.settle(id, "retry")
            return
        place = trainer.consumer.leases[id].step
        trainer.consumer.take(id)
        if lives is None:
            trainer.alarm = step
            trainer.past.add(("alarm", step))
            if has_ranks(options):
                assert self.raised.setdefault(step, (place, set()))[0] == place
                assert all(earlier in trainer.had for earlier in range(place))
                self.raised[step][1].add(trainer)
            return
        if options.max_staleness is not None and step is None:
            assert all(life.version >= self.version - options.max_staleness for life in lives)
        if step is not None:
            self.pinned.setdefault((step, options.rank), {life.serial for life in lives})
            trainer.next_step = step + 1
            trainer.had.add(step)
            assert all(trainer in told for place, told in self.raised.values() if place <= step)
        trainer.held.append((id, step, lives))

    def settle(self, trainer, outcome):
        if not trainer.held:
            return
        id, step, lives = trainer.held.pop(0)
        if outcome == "retry" and step is not None:
            trainer.next_step = min(trainer.next_step, step)
        try:
            trainer.consumer.settle(id, outcome)
        except LeaseExpired:
            trainer.next_step = min(trainer.next_step, step or 0)
            return
        if outcome == "ack":
            self.acks.update((trainer.options.task, life.serial) for life in lives)
            if step is not None:
                trainer.past.add(("step", step))
            else:
                assert all(self.acks[trainer.options.task, life.serial] <= trainer.options.max_uses for life in lives)

    def reject(self, trainer):
        if trainer.held and trainer.options.group_by:
            id, _, lives = trainer.held[0]
            keys = [key for key, life in self.model.lives.items() if lives and life.tags == lives[0].tags]
            try:
                trainer.consumer.reject(id, keys)
            except LeaseExpired:
                self.settle(trainer, "retry")

    def restart(self):
        self.model.restart(compact=self.random.random() < 0.5)
        for trainer in self.random.sample(self.trainers, self.random.choice([0, 0, 1, 2, len(self.trainers)])):
            self.forget(trainer)
        for trainer in self.trainers:
            if trainer.consumer is not None:
                trainer.held = [(id, step, lives) for id, (_, step, lives) in enumerate(trainer.held, 1)]
                steps = [step for _, step, _ in trainer.held]
                self.join(trainer, p.Resumed(steps, trainer.next_step, alarm=trainer.alarm))
                self.model.apply_effects()

    # What producers do.

    def produce(self):
        random, model = self.random, self.model
        if random.random() < 0.45 or not model.lives:
            keys = [f"k{next(self.keys)}" for _ in range(random.randint(1, 4))]
        else:
            keys = random.sample(list(model.lives), min(len(model.lives), random.randint(1, 5)))
        names = random.choice([["x"], ["y"], ["x", "y"], ["x", "y"], ["z"], []])
        lengths = [random.choice([1, 3, 8, 15, 60]) for _ in keys]
        groups = [int(key[1:]) // 3 * 3 // 4 for key in keys]  # one in four has the name of the one before
        tags = [{"g": group, "priority": group % 4} for group in groups]
        common = {"version": self.version - random.choice([0, 0, 0, 1, 3]), "tags": tags}
        kind = random.choices(["put", "shared", "append", "seal", "fail", "untagged"], [20, 3, 9, 4, 1, 2])[0]
        if model.lives and random.random() < 0.2:
            fork = p.Fork(random.choice(list(model.lives)), random.choice([None, None, ["x"], ["y", "z"]]))
            model.write(keys, [], lengths, fork=fork, **common)
            return
        if kind in ("put", "shared", "untagged"):
            common |= {"tags": None} if kind == "untagged" else {}
            cells = [(row, name) for row in range(1 if kind == "shared" else len(keys)) for name in names]
            blobs = [
                p.Blob(bytes([digest] * 16), random.choice([64, 64, 64, 0]), 64, random.choices(cells, k=2))
                for digest in random.sample(range(12), random.choice([0, 0, 1, 2]) if cells else 0)
            ]
            model.write(keys, names, lengths, shared=kind == "shared", blobs=blobs, **common)
            return
        edit = p.Edit(seal_all=True) if kind == "seal" else p.Edit(failure="boom")
        if kind == "append":
            names, offset = names or ["x"], random.choice([None, None, 0, lengths[0]])
            edit = p.Edit(
                {name: p.Chunk(offset, lengths[0], "t") for name in names}, random.choice([None, names]), same=True
            )
        model.write(keys[:1], names if kind == "append" else [], lengths, edit=edit, **common | {"tags": tags[:1]})

    def act(self):
        random, model, trainer = self.random, self.model, self.random.choice(self.trainers)
        weights = {"produce": 25, "take": 45, "ack": 30, "retry": 2, "reject": 1, "crash": 1, "delete": 1}
        weights |= {"advance": 2, "tick": 5, "restart": 1, "get": 1, "prune": 3}
        action = random.choices(list(weights), list(weights.values()))[0]
        if action == "produce":
            self.produce()
        elif action == "delete":
            model.ask(p.Delete(CALL, STREAM, random.sample(list(model.lives), min(len(model.lives), 2))))
        elif action == "prune":
            keys = random.sample(list(lives := model.kept | model.lives), min(len(lives), 3))
            model.delete_fields(keys, random.choice([["x"], ["y"], ["z"], ["x", "z"]]))
        elif action == "get" and model.lives:
            keys = random.choices(list(lives := model.kept | model.lives), k=2)
            model.check_plan(read := model.stream.get(p.Get(0, STREAM, keys, None), 0))
            one, other = (lives[key].cells.keys() - lives[key].doomed for key in keys)
            assert {name for name, _, _ in read.plan.columns if name != BLOB} == one & other
        elif action == "advance":
            self.version += 1
            model.ask(p.Advance(CALL, STREAM, self.version))
        elif action == "tick":
            model.tick(model.now + random.choice([1, 1, 1, 12]))
        elif action == "restart":
            self.restart()
        elif trainer.consumer is None:
            self.join(trainer)
        elif action in ("ack", "retry"):
            self.settle(trainer, action)
        elif action != "get":
            getattr(self, action)(trainer)

    def drain(self):
        model = self.model
        model.ask(p.Finish(CALL, STREAM))
        for _ in range(2000):
            model.apply_effects()
            if all(trainer.ended and not (trainer.held or trainer.inbox) for trainer in self.trainers):
                break
            for trainer in self.trainers:
                if trainer.consumer is None:
                    self.join(trainer)
                elif trainer.held:
                    self.settle(trainer, "ack")
                elif trainer.inbox or not trainer.ended:
                    self.take(trainer)
                model.apply_effects()
            model.tick(model.now + 1)
        model.ask(p.Delete(CALL, STREAM, list(model.kept)))
        model.apply_effects()
        model.check()
        assert all(trainer.ended for trainer in self.trainers)
        assert not model.lives and not model.units
        assert not model.stream.tasks["train"].ledger.steps and not model.stream.tasks["train"].ledger.losses
        for task, serial, reason in model.concluded:
            assert reason is not None or self.acks[task, serial]
        if has_ranks(self.options):
            steps = {step for step, _ in self.pinned}
            assert set(self.pinned) == {(step, rank) for step in steps for rank in range(self.options.world_size)}
            assert steps == set(range(len(steps)))
            assert all(told == set(self.trainers[1:]) for _, told in self.raised.values())


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_catalog_agrees_with_the_model(options, request):
    acked, seeds = 0, request.config.getoption("--seeds")
    for seed in range(max(seeds, 4)):
        if seed >= seeds and acked:  # with some options, one run may drop every sample, and so show little
            break
        print("seed", seed)
        run = Run(seed, options)
        for _ in range(340):
            run.act()
            run.model.apply_effects()
            run.model.check()
        run.drain()
        acked += run.model.stream.tasks["train"].ledger.acked
    assert acked

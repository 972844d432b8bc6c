"""One seed's job: its pipeline, its faults and what is required of it."""

from collections import Counter
from functools import partial
from random import Random
from unittest import mock

from streamq.engine import slices
from streamq.engine.catalog import inputs
from streamq.protocol import messages as p
from tests.simulation.actors import Producer, Stage, Trainer
from tests.simulation.engine import CALL, STREAM, Engine

_FAULTY_ROUNDS = 40
_STEPS_REQUIRED = 3
_IDLE_S_MAX = 3  # for each step: a few ticks
_SILENCE_S_MAX = 500  # or, once a writer that is still there has stopped, a few times the catalog's patience


class Hang(AssertionError):
    pass


class Job:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self._slice = slices.SLICE if seed % 3 else 2  # so that every walk is a chore, with requests held behind it
        self.group_size, self.accumulation = random.choice([1, 2, 2, 4]), random.choice([1, 1, 2, 3])
        self.appends, self.paces_each = random.random() < 0.6, random.random() < 0.2
        names = ["reward", "ref", "critic"][: random.choice([0, 1, 1, 2, 2, 3])]
        self.filter = names[0] if names and random.random() < 0.4 else None
        self._stages = [self._stage(name, names[:index]) for index, name in enumerate(names)]
        if random.random() < 0.15:  # a task that the trainer does not wait for
            self._stages.append({"task": "monitor", "fields": ["x"], "batch_size": random.randint(1, 12)})
        self._ranks = random.choice([None, None, 1, 2])
        self._trainer = self._trainers_options(["x", *names])
        self._fault_rate = random.choice([0.01, 0.03, 0.08])
        self.engine = Engine(["train", *(stage["task"] for stage in self._stages)], durable=random.random() < 0.25)
        self.counts, self.filtered, self.trained = Counter(), set(), set()
        self.made = self._prompt = self._filters_left = 0
        self.last_step, self.silent, self._saved = -1, False, None
        makers = [partial(Producer, self)] * random.randint(1, 3)
        makers += [partial(Stage, self, stage) for stage in self._stages for _ in range(random.choice([1, 1, 1, 2]))]
        self._makers = [*makers, lambda: Trainer(self, self._trainer, self._ranks)]
        self._actors = {}  # by the index of their maker

    def _stage(self, name, earlier):
        random = self.random
        options = {"task": name, "fields": ["x", *(field for field in earlier if random.random() < 0.6)]}
        options |= {"batch_size": random.randint(1, 7), "prefetch": random.randint(0, 1)}
        if self.group_size > 1 and random.random() < 0.3:
            options |= {"group_by": "g", "group_size": self.group_size, "group_policy": "drop"}
            options["batch_size"] = self.group_size * random.randint(1, 3)
        return options | ({"max_wait": 1} if random.random() < 0.1 else {})

    def _trainers_options(self, fields):
        random = self.random
        options = {"task": "train", "fields": fields, "max_staleness": random.choice([0, 0, 1, 2])}
        if random.random() < 0.2:
            options |= {"max_tokens": random.randint(4, 20), "length_field": "x"}
        else:
            options["batch_size"] = self.group_size * random.randint(2 if self._ranks else 1, 3)
        if self.group_size > 1:
            options |= {"group_by": "g", "group_size": self.group_size}
            options |= {"group_policy": random.choice(["raise", "drop", "partial"])}
            options |= {"group_deadline": random.choice([None, None, 20])}
        return options | ({"batches_per_version": self.accumulation} if random.random() < 0.3 else {})

    def next_prompt(self):
        self._prompt += 1
        return self._prompt

    def fault(self, kind, weight=1):
        happens = self._fault_rate and self.random.random() < self._fault_rate * weight
        self.counts[kind] += bool(happens)
        return happens

    def may_filter(self):
        """A filter that took every sample would stop any job."""
        self._filters_left -= 1
        self.counts["filters"] += self._filters_left >= 0
        return self._filters_left >= 0

    def run(self):
        with mock.patch.object(slices, "SLICE", self._slice):
            return self._run()

    def _run(self):
        self._filters_left = 8
        for _ in range(_FAULTY_ROUNDS):
            self._round(share=0.8)
            self._break_something()
        self.engine.catalog.validate()
        self._fault_rate = 0
        for _ in range(_STEPS_REQUIRED):
            self._filters_left = 1
            self._require_a_step()
        self._drain()
        return self.counts

    def _round(self, share=1.0):
        """Returns whether anybody did anything. If nobody did, time passes."""
        engine, active = self.engine, False
        for index, make in enumerate(self._makers):
            if share < 1 and self.random.random() > share:
                continue
            if index not in self._actors:
                actor = make()
                self._actors[index], active = (actor, actor.run()), True
            active |= next(self._actors[index][1], False)
        engine.ask(inputs.Wake())
        if not active or self.random.random() < 0.1:
            engine.now += 0.3 if active else 1
            engine.ask(inputs.Tick())
        if share == 1:
            engine.rest()
            engine.ask(inputs.Wake())
        return active

    def _break_something(self):
        if self._actors and self.fault("kills"):
            self._kill(self.random.choice(list(self._actors)))
        if self.fault("checkpoints"):
            self._saved = self.engine.checkpoint(), self._prompt, set(self.trained)
        if self._saved is not None and self.fault("restores"):
            for index in list(self._actors):
                self._kill(index)
            records, prompt, trained = self._saved
            self.engine.restore(records)
            self.trained, self.filtered, self._ranks = set(trained), set(), self._ranks and self.random.randint(1, 2)
            if self.appends:  # the episodes that may have been under way are run again
                self._prompt = max(prompt - 2, 0)
        if self.engine.stream.durable and self.fault("engine restarts"):
            self._actors.clear()
            self.engine.restart()

    def _kill(self, index):
        for peer in self._actors.pop(index)[0].peers:
            self.engine.ask(p.Bye(0), peer)

    def _require_a_step(self):
        steps, made, idle_s = self.counts["steps"], self.made, 0
        batches = sum(options.get("batch_size", 20) for options in [self._trainer, *self._stages])
        while self.counts["steps"] == steps:
            if not self._round():
                skipped_s = 9 * (idle_s >= _IDLE_S_MAX)
                idle_s, self.engine.now = idle_s + 1 + skipped_s, self.engine.now + skipped_s
            elif not self.silent:
                idle_s = 0
            flooded = self.made - made > 12 * self.group_size * batches
            if flooded or idle_s > (_SILENCE_S_MAX if self.silent else _IDLE_S_MAX):
                stream = self.engine.stream
                waits = [task.explain(task.consumers[0]) for task in stream.tasks.values() if task.consumers]
                raise Hang(f"no step after {self.made - made} samples and {idle_s} s: {waits}")

    def _drain(self):
        engine = self.engine
        engine.ask(p.Finish(CALL, STREAM))
        for _ in range(1000):
            if not engine.stream.table.samples:
                break
            if not self._round():
                engine.now += 30
        engine.catalog.validate()
        assert not (engine.stream.table.samples or engine.stored), engine.stream.stats()
        self.counts["abandoned"] += engine.stream.tasks["train"].ledger.dropped["abandoned"]

"""What the catalog remembers of ranks across a restart, and of freed keys as time passes."""

from tests.catalog.model import Model


def test_a_rank_that_dies_with_the_engine_finishes_alone_after_the_other_has_ended():
    plans = []
    model = Model(["t"], lambda peer, plan, _: plans.append(plan), lambda peer, notice: None)

    def join(rank):
        return model.join(fields=["x"], task="t", batch_size=4, rank=rank, world_size=2, prefetch=0)

    def step(seat):
        seat.want()
        model.apply_effects()
        seat.take((plan := plans.pop()).id)
        seat.settle(plan.id, "ack")
        return plan.step

    model.write(list("abcdefgh"), ["x"], [1] * 8)
    first, second = join(0), join(1)
    assert [step(first), step(second), step(first)] == [0, 0, 1]
    first.leave(clean=True)
    model.apply_effects()
    model.restart(compact=False)
    assert step(join(1)) == 1
    join(0).want()
    model.apply_effects()
    assert not (plans or model.lives)


def test_a_freed_key_is_refused_for_a_minute_however_many_follow_it():
    model = Model(["t"], lambda *_: None, None)
    seat = model.join(fields=["x"], task="t")
    model.write(["a"], ["x"], [1])
    seat.take(1)
    seat.settle(1, "ack")
    for now in 1, 9, 59:
        model.stream.table.freed.recent.update(f"{now}-{number}" for number in range(70_000))
        model.tick(now)
        assert not model.write(["a"], ["y"], [1])
    model.tick(60)
    model.tick(120)
    assert model.write(["a"], ["y"], [1])

"""The placement policy alone."""

from dataclasses import dataclass

from streamq.tiers.placement import HEAT_HALF_LIFE_S, Heat, Placement


@dataclass(eq=False)
class Item:
    nbytes: int = 10
    was_read: bool = False


def test_the_window_is_the_first_quarter_of_the_budget():
    items = [Item() for _ in range(6)]
    assert Placement(100, Heat()).window(items) == items[:2]
    assert Placement(100, Heat()).window([Item(26), *items]) == []


def test_what_is_finished_leaves_first_then_what_is_needed_last():
    finished, older, newer = Item(was_read=True), Item(), Item()
    upcoming, absent = [Item() for _ in range(4)], Item()
    policy, resident = Placement(100, Heat()), [*upcoming, older, newer, finished]
    order = [finished, newer, older, upcoming[3], upcoming[2]]
    assert policy.victims(resident, [*upcoming, absent], spare_window=True) == order
    assert policy.victims(resident, upcoming, spare_window=False) == [*order, upcoming[1], upcoming[0]]


def test_what_is_read_often_leaves_last_until_it_cools():
    heat, (hot, once, cold) = Heat(), [Item(was_read=True) for _ in range(3)]
    policy = Placement(100, heat)
    heat.touch([hot, hot, hot, hot, once])
    assert policy.victims([hot, once, cold], [], spare_window=True) == [once, cold, hot]
    for half_lives in range(1, 5):
        heat.cool(half_lives * HEAT_HALF_LIFE_S)
    assert policy.victims([hot, once, cold], [], spare_window=True) == [hot, once, cold]
    assert not heat.of

"""TransferQueue's tags may be any object. Those that the engine cannot hold are stored as marked bytes."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any

from streamq.errors import SchemaError
from streamq.inner.columns import CODEC, check_tags
from streamq.inner.jobs import TAG_MARK
from streamq.units.values import PLAIN

Tags = dict[str, Any]
_SCALARS = PLAIN - {bytes}


def stored(tags: Mapping[str, Any] | None) -> Tags | None:
    if not isinstance(tags, Mapping):
        return check_tags(tags)
    if _SCALARS.issuperset(map(type, tags.values())):
        try:
            return check_tags(tags)
        except SchemaError:
            pass
    return check_tags({name: _stored_value(value) for name, value in tags.items()})


def _stored_value(value: Any) -> Any:
    if type(value) is not bytes and _is_plain(value, 0):
        try:
            check_tags({"tag": value})
        except SchemaError:
            pass
        else:
            return value
    return TAG_MARK + CODEC.encode(value)


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) in (list, dict) and depth < 8:
        return all(_is_plain(item, depth + 1) for item in (value.values() if type(value) is dict else value))
    return type(value) in PLAIN


def restore(all_tags: Collection[Tags]) -> None:
    """Decode, in place, the values that `stored` made into marked bytes."""
    if bytes in _types(all_tags):
        for tags in all_tags:
            for name, value in tags.items():
                if type(value) is bytes and value.startswith(TAG_MARK):
                    [tags[name]] = CODEC.decode_rows([value[len(TAG_MARK) :]], 1)


def copied(all_tags: Collection[Tags]) -> list[Tags]:
    """A deep copy. `copy.deepcopy` would take longer over a step's tags than the engine takes to send them."""
    if set(map(type, all_tags)) <= {dict} and _types(all_tags) <= PLAIN:
        return list(map(dict.copy, all_tags))
    return [copy.deepcopy(tags) for tags in all_tags]


def _types(all_tags: Iterable[Tags]) -> set[type]:
    return set(map(type, chain.from_iterable(map(dict.values, all_tags))))

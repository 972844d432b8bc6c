"""Finds a selector by name, and seeds it. The catalog is given this, since it loads no code and takes no entropy."""

from __future__ import annotations

from importlib.metadata import entry_points
from random import Random
from typing import cast

from streamq.engine.catalog.batching.locality import Local
from streamq.errors import UsageError
from streamq.protocol.messages import ConsumeOptions
from streamq.selectors import Fifo, Priority, Selector, Uniform

_BUILT_IN = {"fifo": Fifo, "uniform": Uniform, "priority": Priority, "local": Local}


def load_selector(options: ConsumeOptions, progress: int) -> Selector:
    """`progress` goes into the seed, so that a restored task does not repeat its first draws."""
    name = options.selector
    plugins = {} if name in _BUILT_IN else {point.name: point for point in entry_points(group="streamq.selectors")}
    if name not in _BUILT_IN and name not in plugins:
        raise UsageError(
            f"there is no selector {name!r}, only {[*_BUILT_IN, *plugins]}: install it where the engine runs, "
            "under the entry-point group 'streamq.selectors'"
        )
    random = Random(None if options.seed is None else f"{options.seed}:{progress}")
    try:
        factory = _BUILT_IN.get(name) or plugins[name].load()
        return cast(Selector, factory(random, **options.selector_options))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot make selector {name!r}: {error!r}") from error

"""The options that shape the drop-in's answers. Whoever gives one notes it in the engine, for the whole job."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NamedTuple

from streamq.errors import UsageError

_LAST_DENSE = (0, 1, 6)  # the last TransferQueue that stacks rows of equal shape
_VARIABLES = {"expected": "TQ_PRE_ALLOC_SAMPLE_NUM", "patience_s": "TQ_CONTROLLER_GET_METADATA_TIMEOUT"}


class Conventions(NamedTuple):
    sampler: str = "SequentialSampler"
    group: int = 1
    polling_mode: bool = False
    patience_s: int = 5  # of `get_meta`, when it does not poll
    expected: int = 1  # rows of each partition, which count as neither produced nor consumed until they come
    dense_rows: bool = False

    @classmethod
    def of(cls, notes: Mapping[str, Any]) -> Conventions:
        noted = {name: notes[name] for name in cls._fields if notes.get(name) is not None}
        return cls(dense_rows=_installed_is_dense())._replace(**noted)


def from_environment() -> dict[str, int]:
    given = {name: text for name, variable in _VARIABLES.items() if (text := os.environ.get(variable))}
    for name, text in given.items():
        if not text.isdecimal():
            raise UsageError(f"{_VARIABLES[name]} must be a whole number, not {text!r:.80}")
    return {name: int(text) for name, text in given.items()}


def _installed_is_dense() -> bool:
    """A framework that pins an old TransferQueue has it installed, and expects what that one gives."""
    versions = [found.version for found in metadata.distributions(name="transferqueue")]
    return bool(versions) and tuple(map(int, re.findall(r"\d+", versions[0])[:3])) <= _LAST_DENSE

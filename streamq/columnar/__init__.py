"""Samples' values as Arrow columns, and back. Only `arrays` imports pyarrow, which is an extra."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection

from streamq.errors import UsageError


def need(package: str, what: str, install: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{what} needs {package}: pip install {install}")


def need_pyarrow(what: str) -> None:
    need("pyarrow", what, "'streamq[parquet]'")


def unused(name: str, fields: Collection[str]) -> str:
    """The name for a column of streamq's own, such as "key". If a field has it, the field keeps it."""
    while name in fields:
        name = f"_{name}"
    return name

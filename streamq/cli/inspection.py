"""`streamq inspect`, for people. Names are quoted, so that no user's text can act on the terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from streamq.errors import name_some
from streamq.sizes import format_size


def describe(path: str, report: dict[str, Any]) -> Iterator[str]:
    yield f"{path!r}: format version {report['format_version']}, {len(report['streams'])} streams"
    for name, stream in report["streams"].items():
        state = stream["state"] + (", durable" if stream["durable"] else "")
        size = f"{stream['samples']} samples in {stream['units']} units, {format_size(stream['bytes'])}"
        yield f"stream {name!r} ({state}): {size}"
        for field, kind in stream["fields"].items():
            yield f"  field {field!r}: {kind}"
        for task, counts in stream["tasks"].items():
            dropped = sum(counts["dropped"].values())
            yield f"  task {task!r}: {counts['held']} to go, {counts['acked']} acknowledged, {dropped} dropped"
        if damaged := stream["damaged_keys"]:
            yield f"  DAMAGED: {len(damaged)} samples: {name_some(damaged)}"
    if report["in_use"]:
        yield "An engine is using this directory, so files may have changed while they were read."
    elif report["journal"] == "torn":
        yield "The journal ends in a write that a crash cut short. No call had returned for it, and it is left out."
    if report["journal"] == "doubtful":
        yield "The journal's last write is torn or damaged. An engine leaves it out, and sets the files aside."
    else:
        yield "Every checksum matches." if report["intact"] else "Some samples cannot be read."

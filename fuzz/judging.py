"""What counts as a fault: any error but streamq's own, raised or logged, and any failure to allocate."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import streamq

_PACKAGE = Path(streamq.__file__).parent


@contextmanager
def refusable() -> Iterator[None]:
    """The input may be refused here, but not after an attempt to allocate whatever it asked for."""
    try:
        yield
    except streamq.CapacityError:  # a batch's size has no limit but memory, and its buffer is mapped, not filled
        pass
    except streamq.StreamqError as error:
        cause: BaseException | None = error
        while cause := cause and cause.__context__:
            if isinstance(cause, MemoryError) or "allocate memory" in str(cause):
                raise cause from None


class _Swallowed(logging.Handler):
    """The engine outlives a fault in a request by logging it."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1] is not None:
            self.errors.append(record.exc_info[1])


def check(run: Callable[[bytes], object], data: bytes) -> object:
    """Raises the fault that an input causes, if any."""
    logging.root.addHandler(swallowed := _Swallowed())
    try:
        result = run(data)
    finally:
        logging.root.removeHandler(swallowed)
    if swallowed.errors:
        raise swallowed.errors[0]
    return result


def kind_of(error: BaseException) -> str:
    """Its type, and the innermost line of streamq that it passed through."""
    while inner := getattr(error, "exceptions", None):
        error = inner[0]
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if Path(f.filename).is_relative_to(_PACKAGE)), frames[-1])
    return f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"

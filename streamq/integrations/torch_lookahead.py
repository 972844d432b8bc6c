"""How far ahead of the trainer a wrapper reads a dataset.

Python's iterators do not say, but the call stack does. A wrapper that holds a batch back gives itself away at one end:

- It asks for its first batch in one place, and for the others in its loop. So each new place that the first requests
  come from puts it one batch further ahead, and the first place that repeats settles it.
- Or it has one loop, and yields again after that.

A wrapper that is wrongly taken to read ahead only has its batches acknowledged later.
"""

from __future__ import annotations

import dis
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import takewhile
from types import CodeType, FrameType

_CALL_BYTES = 4  # once it is warm, Python 3.11 makes some calls from the instruction before
_LEAVES = ("RETURN", "JUMP_BACKWARD", "JUMP_ABSOLUTE")

_Place = frozenset[tuple[CodeType, int]]


class Lookahead:
    def __init__(self) -> None:
        self._places: list[_Place] = []
        self._settled = False
        self._width = 1  # the batches that make one step
        self._steps = 0  # that the wrapper is ahead by
        self._wrapper: CodeType | None = None  # the outermost generator that reads ahead

    def unused(self, taken: int) -> int:
        """Call when a batch is asked for. How many of the `taken` before it the trainer has yet to finish."""
        if not self._settled and taken == len(self._places):
            self._observe()
        return self._steps * self._width + taken % self._width

    def when_done(self, then: Callable[[bool], None]) -> bool:
        """Call at the end of the stream. False if no generator is holding batches back.

        Otherwise `then` is called when it ends, with True if the trainer had asked it for more, and so used them all.
        """
        frames = [frame for frame in _stack() if frame.f_code is self._wrapper]
        if not frames or (loop := frames[-1].f_back) is None:
            return False
        code, at = loop.f_code, loop.f_lasti

        def ended() -> None:
            then(any(other.f_code is code and abs(other.f_lasti - at) <= _CALL_BYTES for other in _stack()))

        frames[-1].f_locals[f"<streamq {id(self)}>"] = marker = _Marker()  # freed with the generator's variables
        weakref.finalize(marker, ended).atexit = False
        return True

    def _observe(self) -> None:
        frames = [frame for frame in _stack() if _is_generator(frame) or frame.f_code.co_name == "__next__"]
        place = frozenset((frame.f_code, frame.f_lineno) for frame in frames)
        if place in self._places:
            self._settled = True
        elif self._places:
            self._steps += 1
            for frame in filter(_is_generator, frames):
                if (frame.f_code, frame.f_lineno) not in self._places[-1]:
                    self._wrapper = frame.f_code
        elif dispatcher := next(filter(_is_dispatcher, _stack()), None):
            loader, self._steps, self._settled = dispatcher.f_locals["self"], 1, True
            if not (loader.split_batches or getattr(loader, "submesh_tp", None)):
                self._width = loader.state.num_processes
            self._wrapper = dispatcher.f_back and dispatcher.f_back.f_code
        else:
            for frame in filter(_yields_after_loop, frames):
                self._steps, self._wrapper = self._steps + 1, frame.f_code
        self._places.append(place)


class _Marker:
    pass


def _stack() -> Iterator[FrameType]:
    """The caller's frames, the innermost first."""
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _yields_after_loop(frame: FrameType) -> bool:
    """Whether it is asking from a `for` loop that yields, and yields again on its way out of that loop."""
    code = list(dis.get_instructions(frame.f_code))
    asking = [step for step in code if step.offset <= frame.f_lasti][-1]
    if asking.opname != "FOR_ITER":
        return False
    inside = (step for step in code if asking.offset < step.offset < asking.argval)
    after = takewhile(lambda step: not step.opname.startswith(_LEAVES), (s for s in code if s.offset >= asking.argval))
    return all(any(step.opname.startswith("YIELD") for step in part) for part in (inside, after))


def _is_dispatcher(frame: FrameType) -> bool:
    """accelerate's default loader takes a batch for each process from one place, which looks like a plain loop."""
    return frame.f_code.co_name == "_fetch_batches" and frame.f_globals.get("__name__") == "accelerate.data_loader"

"""Keeps a fault in the probe from failing the program, or passing for one of the program's.

The probe is made of parts, such as one source or the recording of ops. What is patched or hooked inside `with part:`
belongs to that part. An exception in any of it switches the whole part off and is told once, and the program goes on as
it would without that part. Outside every part nothing is caught, so the portable kernels and the file guard can refuse.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would hide a module of the program's with that name.
import _thread
import os
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

from samebits.errors import SamebitsError
from samebits.recording.facts import ProbeFault

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_MESSAGE = 200
#: If the stack overflows fewer frames than this below a hook, it is the program that has used it up.
_DEEPEST_HOOK = 100
_entered = _thread._local()


class Part:
    """A part of the probe that steps aside as one. `what` is what it observes or pins."""

    def __init__(self, what: str, tell: Callable[[ProbeFault], None] | None, *, is_needed: bool = True) -> None:
        self._what, self._tell, self._is_needed = what, tell, is_needed
        self._parts: list[Part] = []
        self.is_off = False

    def part(self, what: str, *, is_needed: bool = True) -> Part:
        """A part of this one, which goes off with it. Unless it `is_needed`, a verdict holds without it."""
        part = Part(what, self._tell, is_needed=is_needed)
        part.is_off = self.is_off
        self._parts.append(part)
        return part

    def __enter__(self) -> Part:
        vars(_entered).setdefault("parts", []).append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        _entered.parts.pop()
        return error is not None and self._absorbs(error)

    def guard(self, hook: Callable[Arguments, Returned]) -> Callable[Arguments, Returned | None]:
        """A hook that returns None if it fails, and does nothing once this part is off."""

        def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned | None:
            if self.is_off:
                return None
            try:
                return hook(*args, **kwargs)
            except Exception as error:
                if not self._absorbs(error):
                    raise
                return None

        return guarded

    def is_to_blame(self, error: BaseException) -> bool:
        """Whether an exception that came out of this part's code is a fault, and not one for the program to get."""
        if self._tell is None or not isinstance(error, Exception) or isinstance(error, SamebitsError):
            return False
        frames = [entry.tb_frame for entry in _entries(error)]
        if isinstance(error, RecursionError):
            return len(frames) > _DEEPEST_HOOK
        return not any(frame.f_code is for_program.__code__ for frame in frames) and not _has_signal_handler(frames)

    def fail(self, error: str) -> None:
        """Step aside, and tell why."""
        if not self.is_off and self._tell is not None:
            self.switch_off()
            self._tell(ProbeFault(self._what, error, self._is_needed))

    def switch_off(self) -> None:
        """From now on, every patch of this part passes its calls on, and every hook does nothing."""
        self.is_off = True
        for part in self._parts:
            part.switch_off()

    def _absorbs(self, error: BaseException) -> bool:
        if not self.is_to_blame(error):
            return False
        self.fail(describe(error))
        return True


_UNPROTECTED = Part("", None)


def current_part() -> Part:
    """The part that is being installed on this thread, or else one that catches nothing."""
    parts: list[Part] = vars(_entered).get("parts") or [_UNPROTECTED]
    return parts[-1]


def guarded(hook: Callable[Arguments, Returned]) -> Callable[Arguments, Returned | None]:
    """`Part.guard` of the current part."""
    return current_part().guard(hook)


class Hooks(list[Callable[[], None]]):
    """Hooks to be called in turn, each guarded by the part that added it."""

    def append(self, hook: Callable[[], None]) -> None:
        super().append(guarded(hook))

    def run(self) -> None:
        """Call them all."""
        for hook in self:
            hook()


def for_program(function: Callable[..., Returned], /, *args: Any, **kwargs: Any) -> Returned:
    """Make a call in place of the one that the program asked for. What it raises is for the program to get."""
    return function(*args, **kwargs)


def describe(error: BaseException) -> str:
    """The exception, and the last line of ours that it passed."""
    try:
        message = str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE]
    except Exception:
        message = ""
    text = f"{type(error).__name__}: {message}".removesuffix(": ")
    for entry in reversed(list(_entries(error))):
        if (file := entry.tb_frame.f_code.co_filename).startswith(OUR_FOLDER):
            return f"{text}, at samebits/{file.removeprefix(OUR_FOLDER)}:{entry.tb_lineno}"
    return text


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _has_signal_handler(frames: list[FrameType]) -> bool:
    """A time-out of the program's may go off in any frame. Its handler is still set, or still holds that frame."""
    handlers = [getattr(_signal.getsignal(number), "__code__", None) for number in _signal.valid_signals()]
    for frame in frames:
        if not frame.f_code.co_filename.startswith(OUR_FOLDER):
            holds_caller = frame.f_back is not None and any(value is frame.f_back for value in frame.f_locals.values())
            if holds_caller or frame.f_code in handlers:
                return True
    return False

"""Learns how the process ends. The exit status and signals reach the Rust side by themselves."""

import atexit
import os
import signal
import sys
import traceback
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any, NoReturn

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import contained, printable
from commtrace._patches import Patches

MAX_FRAMES = 128
MAX_MESSAGE = 8192
ENDINGS = Feature("the trace may not say how the rank ended")


@dataclass(frozen=True)
class Failure:
    exception: str | None = None
    traceback: list[tuple[str, int | None, str]] = field(default_factory=list)
    signal: int | None = None
    exit_code: int | None = None

    @classmethod
    def of(cls, error: BaseException | None) -> "Failure | None":
        """What it means to end by `error`. None if that is no failure."""
        if error is None:
            return None
        if isinstance(error, SystemExit):
            code = error.code if isinstance(error.code, int) else int(error.code is not None)
            return replace(cls.of(error.__context__) or cls(), exit_code=code & 0xFF) if code & 0xFF else None
        frames: list[tuple[str, int | None, str]] = [
            (printable(frame.f_code.co_filename), line if line and line > 0 else None, printable(frame.f_code.co_name))
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        text = "".join(traceback.format_exception_only(error)).strip()
        if len(text) > MAX_MESSAGE:  # half of a credential would not be known for one
            text = text[:MAX_MESSAGE].rsplit(maxsplit=1)[0]
        interrupt = int(signal.SIGINT) if isinstance(error, KeyboardInterrupt) else None
        return cls(printable(text), frames[::-1][:MAX_FRAMES], interrupt)


@contained
def _dying(error: BaseException) -> None:
    if failure := Failure.of(error):
        _native.dying(failure)


@contained
def _suspect_handled_exception() -> None:
    if failure := Failure.of(sys.exc_info()[1]):
        _native.suspect(failure)


@contained
def _before_shutdown() -> None:
    # This finds an uncaught exception also if the job has replaced the hook below with one that does not chain.
    uncaught = None if hasattr(sys, "ps1") else Failure.of(getattr(sys, "last_value", None))
    if uncaught:
        _native.suspect(uncaught)
    _native.wind_down(uncaught is not None)


# As early as can be, so that it runs after the job's own handlers, which may still communicate.
atexit.register(_before_shutdown)


def install(patches: Patches) -> None:
    for watch in (_watch_exceptions, _watch_exit, _watch_children, _watch_handlers, watch_exit_at_once):
        with patches.of(ENDINGS) as part:
            watch(part)


def _watch_exceptions(patches: Patches) -> None:
    report = sys.excepthook

    @patches.replace(sys)
    def excepthook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        _dying(error)
        report(kind, error, frames)


def _watch_exit(patches: Patches) -> None:
    """torch.multiprocessing.spawn, like many a main(), catches the exception and exits while handling it."""
    leave = sys.exit

    @patches.replace(sys)
    def exit(status: Any = None) -> NoReturn:
        if status:
            _suspect_handled_exception()
        leave(status)


def _watch_children(patches: Patches) -> None:
    """Printing it is all that multiprocessing does with an exception that ends a child."""
    print_exception = traceback.print_exc

    @patches.replace(traceback)
    def print_exc(*args: Any, **kwargs: Any) -> None:
        if sys._getframe(1).f_globals.get("__name__") == "multiprocessing.process":
            _suspect_handled_exception()
        print_exception(*args, **kwargs)


def _watch_handlers(patches: Patches) -> None:
    set_handler = signal.signal

    @patches.replace(signal, "signal")
    def set_signal(signalnum: int, handler: Any) -> Any:
        previous = set_handler(signalnum, handler)
        _native.intercept_signal(signalnum)
        return previous


def watch_exit_at_once(patches: Patches) -> None:
    """`os._exit` runs no handler, and is how a forked worker leaves."""
    leave_at_once = os._exit

    @patches.replace(os)
    def _exit(status: int) -> NoReturn:
        if isinstance(status, int):
            if status:
                _suspect_handled_exception()
            _native.wind_down(status != 0)
            _native.exit(status & 0xFF)
        leave_at_once(status)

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
from commtrace._guard import contained, printable
from commtrace._patches import Patches

MAX_FRAMES = 128
MAX_MESSAGE = 8192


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
        interrupt = int(signal.SIGINT) if isinstance(error, KeyboardInterrupt) else None
        return cls(printable(text[:MAX_MESSAGE]), frames[::-1][:MAX_FRAMES], interrupt)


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
    report, leave = sys.excepthook, sys.exit
    print_exception, set_handler = traceback.print_exc, signal.signal

    @patches.replace(sys)
    def excepthook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        _dying(error)
        report(kind, error, frames)

    # torch.multiprocessing.spawn, like many a main(), catches the exception and exits while handling it.
    @patches.replace(sys)
    def exit(status: Any = None) -> NoReturn:
        if status:
            _suspect_handled_exception()
        leave(status)

    # This is all that multiprocessing does with an exception that ends a child.
    @patches.replace(traceback)
    def print_exc(*args: Any, **kwargs: Any) -> None:
        if sys._getframe(1).f_globals.get("__name__") == "multiprocessing.process":
            _suspect_handled_exception()
        print_exception(*args, **kwargs)

    @patches.replace(signal, "signal")
    def set_signal(signalnum: int, handler: Any) -> Any:
        previous = set_handler(signalnum, handler)
        _native.intercept_signal(signalnum)
        return previous

    watch_exit_at_once(patches)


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

"""Keeps the recorder's own errors away from the job, and lets the job's own pass."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from commtrace import _native

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound=Exception)


def own(*kinds: type[E]) -> tuple[type[E], ...]:
    """For an `except` clause: `kinds`, unless the exception is from one of the job's signal handlers.

    Python runs a handler in whichever code comes next, also the recorder's, and a handler can raise any kind.
    """
    error = sys.exc_info()[1]
    return () if error is not None and _native.is_interruption(error) else kinds


@contextlib.contextmanager
def suppress_own(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, by the same rule."""
    try:
        yield
    except own(*kinds):
        return


def weak_key(table: dict[weakref.ref[T], Any], key: T) -> weakref.ref[T]:
    """For an entry that goes when `key` does.

    A WeakKeyDictionary drops its entries in Python code, and what a signal handler raises there is ignored.
    """
    return weakref.ref(key, table.pop)


@functools.cache
def warn(message: str) -> None:
    """Say something once. The warnings module is not used, because a job can make its warnings errors."""
    with suppress_own(OSError):
        os.write(2, f"commtrace: {message}\n".encode(errors="replace"))


def printable(text: str) -> str:
    """`text` without the lone surrogates that file names and the environment can hold, and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def contained(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make an error in `function` end the recording, with one warning, and return None."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except own(Exception) as error:
            reason = printable(f"the recorder failed in {function.__name__}: {error!r}")
            if _native.is_recording():
                _native.abandon(reason)
            else:
                warn(f"{reason}; the job goes on unrecorded")
            return None

    return guarded

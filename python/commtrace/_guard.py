"""Keeps the recorder's own errors away from the job."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from commtrace import _native

P = ParamSpec("P")
T = TypeVar("T")


@functools.cache
def warn(message: str) -> None:
    """Say something once. The warnings module is not used, because a job can make its warnings errors."""
    with contextlib.suppress(OSError):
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
        except Exception as error:
            reason = printable(f"the recorder failed in {function.__name__}: {error!r}")
            if _native.is_recording():
                _native.abandon(reason)
            else:
                warn(f"{reason}; the job goes on unrecorded")
            return None

    return guarded

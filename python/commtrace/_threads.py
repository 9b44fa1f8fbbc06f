"""Learns how a thread ends that has issued ops. Under Ray the job is such a thread, and its process lives on."""

import gc
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from commtrace import _native
from commtrace._features import Feature
from commtrace._patches import Patches

ENDINGS = Feature("the trace may not say how a thread ended")
# From a thread's start to the frame that catches what the thread's function raises.
MOST_RUNNER_FRAMES = 4


def install(patches: Patches) -> None:
    for watch in (_watch_ends, _watch_uncaught, _watch_tasks):
        with patches.of(ENDINGS) as part:
            watch(part)


def _watch_ends(patches: Patches) -> None:
    run = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    @patches.replace(threading.Thread, runs_job=True)
    def _bootstrap_inner(*args: Any, **kwargs: Any) -> None:
        try:
            run(*args, **kwargs)
        finally:
            if _native.has_issued_ops():
                _native.thread_ended(_caught_below(sys._getframe()))


def _watch_uncaught(patches: Patches) -> None:
    report = threading.excepthook

    @patches.replace(threading)
    def excepthook(arguments: Any) -> None:
        _native.thread_ended(None if arguments.exc_type is SystemExit else arguments.exc_value)
        report(arguments)


def _watch_tasks(patches: Patches) -> None:
    fail = Future.set_exception

    @patches.replace(Future)
    def set_exception(self: Future[Any], exception: BaseException | None) -> None:
        if sys._getframe(1).f_globals.get("__name__") == "concurrent.futures.thread":
            _native.thread_ended(exception)
        fail(self, exception)


@ENDINGS.contained
def _caught_below(start: FrameType) -> BaseException | None:
    """An exception that ended the thread's function, and that its runner has kept for another thread.

    Runners keep it each in a way of its own, so it is looked for among the youngest objects.
    """
    for found in (*gc.get_objects(0), *gc.get_objects(1)):
        is_raised = issubclass(type(found), Exception) and found.__traceback__ and found.__traceback__.tb_next
        if is_raised and start in _callers(found.__traceback__.tb_frame):
            return found  # type: ignore[no-any-return]
    return None


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(MOST_RUNNER_FRAMES):
        if frame := frame and frame.f_back:
            yield frame

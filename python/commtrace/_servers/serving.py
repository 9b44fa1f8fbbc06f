"""Adapters for a server's loop: its forward passes, which are steps, and its waits for work between them."""

import threading
from collections.abc import Callable
from typing import Any

from commtrace import _native
from commtrace._features import Feature
from commtrace._servers.adapter import Adapter, Arguments, Entered, Keywords, Recording, Target, adapter
from commtrace._torch import passes


class Pass(threading.local):
    """The forward pass that a thread is in."""

    phase: str | None = None
    graph_mode: str | None = None
    tokens: int | None = None

    def begin(self, phase: str, tokens: int | None) -> bool:
        self.end()
        self.phase, self.tokens = phase, tokens
        passes.begin_pass()
        return True

    def end(self) -> None:
        if self.phase is not None:
            passes.end_pass(self.phase, self.graph_mode, self.tokens)
        self.phase = self.graph_mode = None


def watching(
    module: str, path: str, without: str, before: Callable[..., Any], after: Callable[[Any], object] | None = None
) -> Adapter:
    """Calls `before` with the arguments that it names. Unless that gives None, `after` gets the call's result."""

    def wrap(target: Target, feature: Feature, _recording: Recording) -> None:
        target.watch(feature, target.reader(before), (lambda _seen, result: after(result)) if after else None)

    return adapter(module, path, without, wrap)


class _Wait(threading.local):
    """The wait for work that a thread is in."""

    what: str | None = None


_wait = _Wait()


class _Change:
    """For the length of a call, the thread waits on `what`, or works if that is None."""

    def __init__(self, what: str | None) -> None:
        self._outer = _wait.what
        _switch(what)

    def leave(self, _failed: bool, /) -> None:
        _switch(self._outer)


def _switch(what: str | None) -> None:
    if _wait.what is not None:
        passes.leave_idle()
    _wait.what = what
    if what is not None:
        passes.enter_idle(what)


def idle(module: str, path: str, what: str, when: Callable[..., object] = lambda: True) -> Adapter:
    """A function that waits for work on `what`, in the calls for which `when` holds."""

    def wrap(target: Target, feature: Feature, _recording: Recording) -> None:
        applies = target.reader(when)

        def enter(args: Arguments, kwargs: Keywords) -> Entered | None:
            return _Change(what) if _wait.what is None and applies(args, kwargs) else None

        target.around(enter, feature)

    return adapter(module, path, f"a rank that waits on {what} in {path} looks stalled", wrap)


def busy(module: str, path: str) -> Adapter:
    """A function that does work from within a wait for some."""

    def wrap(target: Target, feature: Feature, _recording: Recording) -> None:
        target.around(lambda _args, _kwargs: None if _wait.what is None else _Change(None), feature)

    return adapter(module, path, f"a hang in {path} passes for an idle server", wrap)


def polling(module: str, path: str) -> Adapter:
    """A function whose ops only pass on a queue's messages, and which all their ranks call.

    An idle server issues thousands of them a second. They are left out, or they would push its work out of the shard.
    """

    def wrap(target: Target, feature: Feature, _recording: Recording) -> None:
        target.around(lambda _args, _kwargs: _native.enter_unrecorded(), feature)

    return adapter(module, path, f"the ops in {path} are recorded, also while the server idles", wrap)

"""Has the processes that a `record` block starts recorded as the block is.

A new Python finds the block's options in its environment, and a forked child has the recording itself. A fork server's
children have neither, since the server may be older than the block and outlives it. They are sent the options along
with their work.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from commtrace._guard import contained
from commtrace._patches import Patches
from commtrace._settings import Settings

BLOCK = "COMMTRACE_BLOCK"
"""Holds the id of the process whose block has set the other variables."""

Variables = Mapping[str, str | None]
"""None stands for a variable that is not set."""

_START = """
try:
    from commtrace import _children, _recording
except ImportError:
    pass
else:
    _children.apply(variables)
    _recording.start_from_environment()
"""


@contained
def pass_on(settings: Settings, patches: Patches) -> None:
    # Here, so that a process that only has COMMTRACE_DIR starts no slower.
    from multiprocessing import forkserver, spawn

    inside = {**settings.variables(), BLOCK: str(os.getpid())}
    outside = apply(inside)
    patches.on_undo(lambda: apply(outside))
    describe, start_server = spawn.get_preparation_data, forkserver.ForkServer.ensure_running
    start_default_server = forkserver.ensure_running

    @patches.replace(spawn)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**describe(name), "commtrace": _Start(inside)}

    @patches.replace(forkserver.ForkServer, "ensure_running")
    def ensure_running(self: forkserver.ForkServer) -> None:
        with _applied(outside):
            start_server(self)

    @patches.replace(forkserver, "ensure_running")
    def ensure_default_running() -> None:
        with _applied(outside):
            start_default_server()


class _Start:
    """Starts a recording in the process that unpickles it, unless that cannot import commtrace."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return exec, (_START, {"variables": self._variables})


def apply(variables: Variables) -> Variables:
    """Returns what undoes it."""
    before = {name: os.environ.get(name) for name in variables}
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


@contextlib.contextmanager
def _applied(variables: Variables) -> Iterator[None]:
    before = apply(variables)
    try:
        yield
    finally:
        apply(before)

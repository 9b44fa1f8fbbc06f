"""Starts and stops the process's one recording."""

import dataclasses
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from commtrace import _children, _direct, _native
from commtrace._exits import Failure
from commtrace._guard import contained, printable, warn
from commtrace._imports import AfterImport
from commtrace._patches import Patches
from commtrace._settings import Settings, step_range

if TYPE_CHECKING:
    from commtrace._torch.session import Session


class _Recording:
    """Waits for the job to import torch, and then hooks it."""

    def __init__(self, settings: Settings, *, is_inherited: bool = False) -> None:
        """One that `is_inherited` comes from the block of the process that has started this one."""
        self.settings, self.is_inherited = settings, is_inherited
        self.session: Session | None = None
        self._waiting: AfterImport | None = None
        self._patches = Patches()
        if settings.nccl_direct:
            _direct.load_plugin(self._patches)
        if "torch" in sys.modules:
            self._hook(job_is_running=not is_inherited)
        else:
            self._waiting = AfterImport({"torch": lambda: self._hook(job_is_running=False)})

    @contained
    def _hook(self, job_is_running: bool) -> None:
        if sys.modules["torch"].distributed.is_available():
            from commtrace._torch.session import Session

            self.session = Session(self.settings)
            if job_is_running:
                self.session.catch_up()

    def include_children(self) -> None:
        _children.pass_on(self.settings, self._patches)

    def is_rank(self) -> bool:
        return self.session is not None and self.session.groups.worlds.default is not None

    def gives_way_to(self, settings: Settings) -> bool:
        """A process's own block counts before its parent's, unless that would split its records in one folder."""
        return self.is_inherited and not (self.is_rank() and settings.folder == self.settings.folder)

    @contained
    def stop(self, failure: Failure | None) -> None:
        if self._waiting:
            self._waiting.cancel()
        _native.wind_down(failure is not None)
        _native.finish(failure)
        if self.session:
            self.session.unhook()
        self._patches.undo()


_current: _Recording | None = None


@contained
def start_from_environment() -> None:
    """Record the whole process. The package's .pth file calls this, perhaps twice, if COMMTRACE_DIR is set."""
    global _current
    if not _current:
        settings = Settings.from_environment(os.environ["COMMTRACE_DIR"])
        _current = _Recording(settings, is_inherited=_children.BLOCK in os.environ)


@contextmanager
def record(
    folder: str | os.PathLike[str],
    *,
    labels: Mapping[str, object] | None = None,
    hook: Literal["auto", "native", "portable"] | None = None,
    hang_timeout: float | None = None,
    idle_groups: Iterable[str] | None = None,
    timing: Literal["auto", "on", "off"] | None = None,
    max_size: int | str | None = None,
    steps: str | int | range | None = None,
    spool: str | os.PathLike[str] | None = None,
    nccl_direct: bool | None = None,
    on_hang: Literal["report", "abort", "off"] | None = None,
    data: bool | None = None,
) -> Iterator[None]:
    """Record into shards in `folder`: this process until the block is left, and those that the block starts.

    Every rank enters the block, before or after `init_process_group`, or else the process that starts the ranks does.
    An option that is not given comes from its COMMTRACE_* variable. If the process is being recorded already, that
    recording goes on and the block adds nothing.
    """
    global _current
    given: dict[str, Any] = {
        "labels": None if labels is None else {str(key): str(value) for key, value in labels.items()},
        "hook": hook,
        "timing": timing,
        "max_size": None if max_size is None else str(max_size),
        "steps": None if steps is None else step_range(steps),
        "spool": os.fspath(spool) if isinstance(spool, os.PathLike) else None if spool is None else str(spool),
        "hang_timeout": hang_timeout,
        "nccl_direct": nccl_direct,
        "on_hang": on_hang,
        "data": data,
        "idle_groups": None if idle_groups is None else frozenset(idle_groups),
    }
    options = {name: value for name, value in given.items() if value is not None}
    settings = dataclasses.replace(Settings.from_environment(folder), **options)
    if _current and _current.gives_way_to(settings):
        _current.stop(None)
    elif _current:
        if not _current.is_inherited:
            warn(
                f"nothing is written to {settings.folder}: the process is being recorded to {_current.settings.folder}"
            )
        yield
        return
    recording = _current = _Recording(settings)
    recording.include_children()
    failure = None
    try:
        yield
    except BaseException as error:
        failure = Failure.of(error)
        raise
    finally:
        _current, is_rank = None, recording.is_rank()
        recording.stop(failure)
    if not is_rank:
        _warn_if_empty(settings.folder)


@contained
def _warn_if_empty(folder: Path) -> None:
    def look() -> None:
        with suppress(OSError):
            if not any(folder.glob("*.shard")):
                warn(
                    f"nothing has been recorded in {folder}: no process group was made, here or in a process that the "
                    "block started. Processes that are older than the block need COMMTRACE_DIR"
                )

    # The folder may not answer.
    looking = threading.Thread(target=look, daemon=True)
    looking.start()
    looking.join(1)


def session() -> "Session | None":
    return _current.session if _current else None


def is_recording() -> bool:
    """Whether ops are being recorded now, so that work that only describes one is worth doing."""
    return session() is not None and not sys.modules["torch"].compiler.is_dynamo_compiling() and _native.is_recording()


def step(
    *,
    phase: Literal["prefill", "decode", "mixed", "idle"] | None = None,
    graph_mode: Literal["none", "piecewise", "full"] | None = None,
    tokens: int | None = None,
) -> None:
    """Mark the end of a step. Reports keep steps of different phases, graph modes and numbers of tokens apart.

    It does nothing when the process is not being recorded, but a bad argument raises ValueError either way.
    """
    # In a compiled region the mark would break the graph.
    if _is_compiling():
        return
    _native.check_step(phase, graph_mode)
    if tokens is not None and not (isinstance(tokens, Integral) and 0 <= tokens < 2**64):
        raise ValueError(f"tokens must be an integer that is not negative, not {tokens!r}")
    if session():
        _native.step(phase, graph_mode, tokens)


@contextmanager
def idle(what: str = "its queue") -> Iterator[None]:
    """Say that the block waits for work on `what`. However long that takes, it is part of no step, and no hang."""
    is_marked = is_recording()
    try:
        if is_marked:
            _native.enter_idle(printable(str(what)))
        yield
    finally:
        if is_marked:
            _native.leave_idle()


def _is_compiling() -> bool:
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and bool(compiler.is_dynamo_compiling())


def mark_idle(group: object) -> None:
    """Say that the job idles in ops on this ProcessGroup, as a server does, so that a long wait there is no hang."""
    if _current and _current.session:
        _current.session.groups.mark_idle(group)

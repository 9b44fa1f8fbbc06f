"""Hooks torch in two stages.

Many processes import torch and never communicate: launchers, data loaders, compile workers. They get only the few
patches that see a group being made. The first group starts the recorder proper.
"""

import os
import sys
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from commtrace import _exits, _features, _native, _threads
from commtrace._bypass import Bypasses
from commtrace._features import Feature
from commtrace._guard import contained, own, printable, suppress_own, warn
from commtrace._patches import Patches
from commtrace._servers import Servers
from commtrace._settings import Settings
from commtrace._torch import (
    backward,
    batches,
    creation,
    futures,
    graphs,
    host_spans,
    latecomer,
    native,
    parameters,
    portable,
    registered,
    steps,
    streams,
    symmetric,
)
from commtrace._torch.custom import CustomOps
from commtrace._torch.dispatch import OPS
from commtrace._torch.groups import Groups
from commtrace._torch.verdict import Verdict, verdict
from commtrace._torch.worlds import Worlds

THREAD_NAMES = Feature("some threads have no names")


@dataclass(frozen=True)
class Options:
    folder: str
    max_bytes: int
    spool: str
    steps: tuple[int, int | None]
    hang_timeout: float | None
    main_thread: int
    device_kind: str
    blocking_wait: bool
    idle_groups: list[str]
    timing: str
    data: bool


class Session:
    def __init__(self, settings: Settings, trusted: Verdict | None = None) -> None:
        """`trusted` stands in for the self-test's verdict, which the self-test itself cannot wait for."""
        self._settings, self._trusted = settings, trusted
        self._patches = Patches()
        self._hook: str | None = None
        self._why_portable: str | None = None
        self._started = False
        self._lock = threading.RLock()
        self.groups = Groups(Worlds(settings, self._start), settings.idle_groups)
        self.custom_ops = CustomOps(self.groups)
        self._bypasses = Bypasses(self._patches)
        self._servers = Servers(self._patches, self)
        creation.install(self._patches, self.groups)
        _threads.install(self._patches)
        if settings.data:
            parameters.watch_modules(self._patches)
        # A child of multiprocessing may be told its rank only later.
        is_child = "--multiprocessing-fork" in sys.orig_argv
        self._watch = latecomer.Watch(settings) if is_child or latecomer.seat() else None
        _sessions.add(self)
        self._start_unless_creation_is_seen()

    def catch_up(self) -> None:
        """Start in a process that may have groups already."""
        self._start()
        self.groups.adopt_existing()

    def unhook(self) -> None:
        self._stop_watch()
        _sessions.discard(self)
        self._patches.undo()

    @OPS.contained
    def meet_group(self, boxed: object) -> None:
        """The native hook has seen an op on a group that it does not know."""
        self.groups.meet(dist.ProcessGroup.unbox(boxed))

    def _stop_watch(self) -> None:
        if self._watch:
            self._watch.stop()

    def _start_unless_creation_is_seen(self) -> None:
        """Then only the hook on the ops can tell that the process has a group."""
        if _features.is_unseen("creations"):
            self._start()

    def _start(self) -> str | None:
        """Start the recorder, once in each process. Returns the hook's name for as long as it is recording."""
        self._stop_watch()
        with self._lock:
            if not self._started:
                try:
                    self._started = True
                    self._start_recorder()
                except BaseException:
                    # Half of the hooks would give a wrong trace. Before the first, the next group can start afresh.
                    self._started = _native.is_recording()
                    _native.abandon("a signal handler raised an exception while the recorder was starting")
                    raise
        return self._hook if _native.is_recording() else None

    @contained
    def _start_recorder(self) -> None:
        _native.locate_torch(Path(torch.__file__).parent / "lib")
        _check_layout()
        has_gpu = bool(torch.version.hip or (torch.version.cuda and _native.has_cuda_driver()))
        needs_test = has_gpu or self._settings.hook != "portable"
        allowed = self._trusted or (verdict() if needs_test else Verdict())
        _native.start(_options(self._settings), self)
        for thread in threading.enumerate():
            _name(thread)
        self._hook = self._hook or self._install(allowed)  # a forked child has its parent's hooks
        if self._why_portable:
            _native.note(printable(f"the portable hook was used, because {self._why_portable}"))
        self._bypasses.write()
        self._servers.start()
        _features.write_losses()
        if has_gpu:
            native.trace_gpu(allowed)

    def _install(self, allowed: Verdict) -> str:
        patches = self._patches
        is_native = self._settings.hook != "portable" and self._install_native(allowed)
        if not is_native:
            portable.install(patches, self.groups)
            if self._settings.hook == "native":
                warn(f"the portable hook is used, because {self._why_portable}")
        batches.install(patches, self.groups, is_native)
        registered.install(patches, self.groups)
        if self._settings.data:
            parameters.install(patches)  # first, so that a sample's time counts as the optimizer's
        for part in (futures, backward, graphs, host_spans, steps, symmetric, _exits):
            part.install(patches)
        if self._settings.timing != "off":
            streams.install(patches)
        with patches.of(THREAD_NAMES) as naming:
            _name_new_threads(naming)
        return "native" if is_native else "portable"

    def _install_native(self, allowed: Verdict) -> bool:
        if not allowed.ops:
            self._why_portable = allowed.reason
            return False
        try:
            native.install(self._patches)
        except own(Exception) as error:
            self._why_portable = f"the native one could not be installed: {error!r}"
            return False
        return True

    def _forked(self) -> None:
        """The child is no rank, until it makes a group of its own."""
        is_launched = not self._started and not latecomer.seat()
        self._watch = latecomer.Watch(self._settings) if is_launched else None
        self._started, self._lock = False, threading.RLock()
        self.groups.forget_all()
        self.custom_ops = CustomOps(self.groups)
        self._start_unless_creation_is_seen()


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        session._forked()


os.register_at_fork(after_in_child=_after_fork)


def _check_layout() -> None:
    """Groups and `Work`s are told apart by their addresses, which torch itself gives only for a group."""
    with suppress_own(AttributeError, TypeError):
        probe = dist.ProcessGroup(0, 1)
        if _native.address_of(probe) != probe._id():
            raise RuntimeError(f"the objects of torch {torch.__version__} have a layout that is not known")


def _name_new_threads(patches: Patches) -> None:
    start_thread = threading.Thread.start

    @patches.replace(threading.Thread)
    def start(self: threading.Thread, *args: Any, **kwargs: Any) -> None:
        start_thread(self, *args, **kwargs)
        _name(self)


def _name(thread: threading.Thread) -> None:
    if thread.ident is not None:
        _native.name_thread(thread.ident, printable(thread.name))


def _options(settings: Settings) -> Options:
    accelerator: Any = torch.accelerator.current_accelerator()
    blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return Options(
        folder=os.fspath(settings.folder),
        max_bytes=_native.parse_max_size(settings.max_size),
        spool=settings.spool,
        steps=settings.steps,
        hang_timeout=settings.hang_timeout,
        main_thread=threading.main_thread().ident or 0,
        device_kind="rocm" if torch.version.hip else getattr(accelerator, "type", "cuda"),
        blocking_wait=blocking.lower() in ("1", "y", "yes", "t", "true"),
        idle_groups=sorted(settings.idle_groups),
        timing=settings.timing,
        data=settings.data,
    )

"""Says where a rank is that has not come to `init_process_group`, while the others wait there.

Such a process has no recorder yet. If its launcher has told it its rank, a thread looks into the folder now and then,
until the process has a group.
"""

import _thread
import atexit
import os
import sys
import threading

from commtrace import _native
from commtrace._exits import Failure
from commtrace._guard import suppress_own
from commtrace._settings import Settings
from commtrace._torch import process

SEATS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
LONGEST_PAUSE_S = 10.0


def seat() -> tuple[int, int, int] | None:
    """The rank, the world's size and the attempt, as far as the environment tells."""
    for names in SEATS:
        rank, size = (os.environ.get(name, "") for name in names)
        if all(text.isdecimal() and len(text) < 9 for text in (rank, size)):
            return (int(rank), int(size), process.attempt()) if int(size) > 1 else None
    return None


class Watch:
    def __init__(self, settings: Settings) -> None:
        self._shard, self._pid = _native.Latecomer(settings.folder), os.getpid()
        self._pause_s = min((settings.hang_timeout or 3 * LONGEST_PAUSE_S) / 3, LONGEST_PAUSE_S)
        self._main = threading.get_ident()
        self._is_over, self._has_ended = threading.Event(), threading.Event()
        self._failure: Failure | None = None
        # The job does not find such a thread among its own, and so never waits for it.
        with suppress_own(RuntimeError):
            _thread.start_new_thread(self._run, ())
            atexit.register(self._at_exit)

    def stop(self) -> None:
        self._is_over.set()

    def _run(self) -> None:
        while not self._is_over.wait(self._pause_s) and self._report():
            pass
        if not (self._failure and self._report()):
            self._shard.withdraw()
        self._has_ended.set()

    def _at_exit(self) -> None:
        failure = Failure.of(getattr(sys, "last_value", None))
        if failure and self._pid == os.getpid() and not self._is_over.is_set():
            self._failure = failure
            self.stop()
            self._has_ended.wait(1)  # the folder may not answer

    def _report(self) -> bool:
        with suppress_own(Exception):
            if known := seat():
                frame = sys._current_frames().get(self._main)
                return self._shard.report(frame, known, process.describe(None), self._failure)
        return False

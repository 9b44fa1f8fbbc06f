"""Runs a command, and says what it took."""

import os
import resource
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

LEAST_FREE_BYTES = 2**30


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    status: int
    output: str
    errors: str
    # The limit that ended it, if one did. Its figures are then lower bounds.
    limit: str | None


@dataclass(frozen=True)
class Limits:
    seconds: float
    address_bytes: int | None
    # The command is ended before it fills this folder's disk.
    folder: Path


def run(command: Sequence[object], merge_errors: bool = False, limits: Limits | None = None) -> Run:
    """Standard error is the caller's, unless it is merged or there are limits."""
    ended, passed = threading.Event(), list[str]()
    cap = limits and limits.address_bytes

    def watch(limits: Limits) -> None:
        while not passed and not ended.wait(0.25):
            if time.perf_counter() - began > limits.seconds:
                passed.append("time")
            elif shutil.disk_usage(limits.folder).free < LEAST_FREE_BYTES:
                passed.append("disk")
        if passed:
            os.kill(child.pid, signal.SIGKILL)

    # Linux starts a child's peak at its parent's, so this process must stay small.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output if merge_errors else errors if limits else None
        )
        if cap:
            resource.prlimit(child.pid, resource.RLIMIT_AS, (cap, cap))
        watcher = threading.Thread(target=lambda: limits and watch(limits), daemon=True)
        watcher.start()
        # The child keeps its pid until the watcher has gone.
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        seconds = time.perf_counter() - began
        ended.set()
        watcher.join()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        said, complaint = output.read(), errors.read()
    if child.returncode and any(sign in complaint for sign in ("memory allocation of", "Cannot allocate memory")):
        passed.append("memory")
    cpu_seconds, limit = usage.ru_utime + usage.ru_stime, next(iter(passed), None)
    return Run(seconds, cpu_seconds, usage.ru_maxrss / 1024, child.returncode, said, complaint, limit)


def quickest(runs: Sequence[Run]) -> Run:
    return min(runs, key=lambda it: it.seconds)

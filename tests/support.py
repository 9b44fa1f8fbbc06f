"""Runs real jobs for the end-to-end tests: on loopback, under a time limit, and leaving no process behind."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import pytest

JOBS = Path(__file__).parent / "jobs"
FORK_SERVER = Path(__file__).parent / "fork_server"
WORKLOADS = ("ddp", "fsdp", "tensor_parallel", "pipeline", "experts", "compiled", "same_seq", "decode")
TIMEOUT_S = 300

Argument = str | int | float | Path
T = TypeVar("T")
_running: "list[Running]" = []


@functools.cache
def has_gpu() -> bool:
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


@functools.cache
def has_torch() -> bool:
    """Under `scripts/test.sh --quick`, without_torch/ has taken its place."""
    spec = importlib.util.find_spec("torch")
    return spec is not None and Path(spec.origin).resolve().parents[1].name != "without_torch"


def can_fork() -> bool:
    """CUDA does not survive a fork, so a machine with a GPU has no fork server."""
    return has_torch() and not has_gpu()


@contextlib.contextmanager
def fork_server(
    env: Mapping[str, Argument] | None = None, prefix: Sequence[Argument] = ()
) -> Iterator[dict[str, Argument]]:
    """Gives `env` with the address of a server for its jobs, which imports torch when the first of them comes.

    conftest.py starts one. Jobs whose `env` has what is read before that import, such as LD_PRELOAD, need their own.
    So do those of another host, whose server is started behind `prefix`.
    """
    if not can_fork():
        yield dict(env or {})
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(256)
        command = [*prefix, sys.executable, "-u", FORK_SERVER / "server.py", str(listener.fileno())]
        with subprocess.Popen(command, env=environment(env), stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()
            yield {**(env or {}), "TESTS_FORK_SERVER": f"{folder}/socket"}


def warm(*args: Argument) -> list[Argument]:
    """`python ARGS`, with torch imported already where that can be. fork_server/server.py says what differs."""
    return [sys.executable, *(["-S", FORK_SERVER / "client.py"] if can_fork() else []), *args]


def warm_workers() -> list[Argument]:
    """The options that give a replay on `torch` its workers from the fork server."""
    return ["--python", FORK_SERVER / "python"] if can_fork() else []


def python(job: str | Path, *args: Argument) -> list[Argument]:
    """The command that runs a script in a new process, by its name in tests/jobs or its full path."""
    return [sys.executable, JOBS / job, *args]


def under_ulimit(flag: str, kib: int) -> list[Argument]:
    """The start of a command whose memory is capped."""
    return ["sh", "-c", f'ulimit -{flag} {kib} && exec "$@"', "sh"]


def torchrun(
    job: str | Path, *args: Argument, ranks: int = 4, options: Sequence[str] = (), cold: bool = False
) -> list[Argument]:
    """The command that runs a script on `ranks` ranks, which meet on a free port of loopback.

    It is the real torchrun. Unless `cold`, it and its ranks come from the fork server.
    """
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous, *options]
    if cold or not can_fork():
        return [sys.executable, *launcher, JOBS / job, *args]
    return warm(*launcher, "--no-python", *warm(JOBS / job, *args))


def environment(extra: Mapping[str, Argument] | None = None) -> dict[str, str]:
    """This process's environment, with the installed executables on the PATH and no COMMTRACE_* but `extra`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("COMMTRACE_")}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    fixed = {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return inherited | fixed | {name: str(value) for name, value in (extra or {}).items()}


@dataclass
class Running:
    process: "subprocess.Popen[bytes]"
    _stdout: IO[bytes]
    _stderr: IO[bytes]
    _torch_wanted: IO[bytes]

    def skip_if_torch_was_wanted(self) -> None:
        """In the quick tests, without_torch/ writes to this file from any process of the command."""
        if os.fstat(self._torch_wanted.fileno()).st_size:
            pytest.skip("needs torch")

    def result(self) -> "subprocess.CompletedProcess[str]":
        """The status, None while it runs, and what it has printed so far."""
        self.skip_if_torch_was_wanted()
        stdout, stderr = (
            os.pread(file.fileno(), 1 << 26, 0).decode(errors="replace") for file in (self._stdout, self._stderr)
        )
        return subprocess.CompletedProcess(self.process.args, self.process.poll(), stdout, stderr)

    def until(self, found: Callable[[], T | None], timeout: float = TIMEOUT_S) -> T:
        """Poll until `found` gives something. It is a failure if the command ends first, or the time is up."""
        deadline = time.monotonic() + timeout
        while True:
            is_over = self.process.poll() is not None or time.monotonic() > deadline
            # It may wait for another command, as a watcher does for its job.
            for running in (self, *_running):
                running.skip_if_torch_was_wanted()
            if value := found():
                return value
            assert not is_over, f"gave up waiting: {_report(self.result())}"
            time.sleep(0.1)

    def kill(self) -> None:
        """SIGKILL the command and its descendants, which torchrun puts in sessions of their own."""
        if self.process.poll() is None:
            for pid in _family(self.process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()


@contextlib.contextmanager
def started(
    command: Sequence[Argument], env: Mapping[str, Argument] | None = None, cwd: Path | None = None
) -> Iterator[Running]:
    """Run a command for the length of the block."""
    with (
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
        tempfile.NamedTemporaryFile() as wanted,
    ):
        arguments = list(map(str, command))
        env = {**(env or {}), "TESTS_TORCH_WANTED": wanted.name}
        process = subprocess.Popen(
            arguments, env=environment(env), cwd=cwd, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
        running = Running(process, stdout, stderr, wanted)
        _running.append(running)
        try:
            yield running
        finally:
            _running.remove(running)
            running.kill()
            running.skip_if_torch_was_wanted()


def run(
    command: Sequence[Argument],
    env: Mapping[str, Argument] | None = None,
    *,
    status: int | None = 0,
    timeout: float = TIMEOUT_S,
    cwd: Path | None = None,
) -> "subprocess.CompletedProcess[str]":
    """Run a command to its end, which must come in time and with `status`, unless that is None."""
    with started(command, env, cwd) as running:
        deadline = time.monotonic() + timeout
        while running.process.poll() is None and time.monotonic() < deadline:
            running.skip_if_torch_was_wanted()
            time.sleep(0.005)
        result = running.result()
    assert result.returncode is not None, f"still running after {timeout} s: {_report(result)}"
    assert status in (None, result.returncode), f"expected status {status}: {_report(result)}"
    return result


def assert_goes(left: Callable[[], object], timeout: float = 60) -> None:
    """Poll until `left` gives nothing. It is a failure if the time is up first."""
    deadline = time.monotonic() + timeout
    while found := left():
        assert time.monotonic() < deadline, f"left after {timeout} s: {found}"
        time.sleep(0.05)


def processes_using(folder: Path) -> list[Path]:
    """The processes that have `folder` as their TMPDIR, as a replay's workers inherit it."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"TMPDIR={folder}".encode() in path.read_bytes().split(b"\0"):
                found.append(path.parent)
    return found


def freezing_library(folder: Path) -> Path:
    """Build jobs/frozen_folder.c, for LD_PRELOAD."""
    library = folder / "frozen.so"
    run(["cc", "-shared", "-fPIC", "-o", library, JOBS / "frozen_folder.c", "-ldl"])
    return library


def _report(result: "subprocess.CompletedProcess[str]") -> str:
    return f"{' '.join(result.args)}\nstatus {result.returncode}\n{result.stdout[-2000:]}\n{result.stderr[-6000:]}"


def _family(root: int) -> list[int]:
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    family = [root]
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid]
    return family

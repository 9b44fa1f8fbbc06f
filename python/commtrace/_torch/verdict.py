"""Whether the recorder may lean on this torch's binary interface: runs the self-test, and remembers its answer."""

import contextlib
import fcntl
import functools
import hashlib
import io
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import torch

from commtrace import _native
from commtrace._guard import own, suppress_own

TIMEOUT_S = 120
# Crashing is one of the self-test's ways to say no. Being killed says nothing of torch.
KILLED = (-2, -9, -15)


@dataclass(frozen=True)
class Verdict:
    ops: bool = False
    """Whether the native hook works."""
    gpu: bool = False
    """Whether the callbacks for GPU events work."""
    reason: str = ""


@functools.cache
def verdict() -> Verdict:
    with _locked_cache() as cache:
        with suppress_own(OSError, ValueError, TypeError):
            return Verdict(**json.load(cache))
        found, is_final = _run_self_test()
        if is_final:
            with suppress_own(OSError):
                cache.truncate(0)
                json.dump(asdict(found), cache)
        return found


def _run_self_test() -> tuple[Verdict, bool]:
    unwanted = ("COMMTRACE_", "TORCH_", "TORCHELASTIC_", "GLOO_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "commtrace._torch.self_test"]
    try:
        child = subprocess.run(
            command, env=environment, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S
        )
    except own(OSError, subprocess.TimeoutExpired) as error:
        return Verdict(reason=f"the self-test could not run: {error}"), False
    lines = child.stdout.decode(errors="replace").splitlines()
    failures = [line for line in lines if line.startswith("failed ")]
    detail = "; ".join(failures) or f"it ended with status {child.returncode}"
    found = Verdict(
        "passed ops" in lines, "passed gpu" in lines, f"torch {torch.__version__} failed the self-test: {detail}"
    )
    is_final = "began" in lines and child.returncode not in KILLED and not any("OSError" in it for it in failures)
    return (Verdict(True, True) if found.ops and found.gpu else found), is_final


def _build_id() -> str:
    files = [Path(_native.__file__), *sorted((Path(torch.__file__).parent / "lib").glob("libtorch*.so"))]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    build = [torch.__version__, getattr(torch.version, "git_version", None), sys.version, os.uname().machine, stamps]
    return hashlib.sha256(ascii(build).encode()).hexdigest()[:24]


@contextlib.contextmanager
def _locked_cache() -> Iterator[IO[str]]:
    """This build's file in the cache. The lock makes one rank run the self-test for all that start with it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for folder in (Path(home, "commtrace"), Path(os.environ.get("TMPDIR", "/tmp"), f"commtrace-{os.getuid()}")):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid != os.getuid():
                continue
            cache = (folder / f"self-test-{_build_id()}.json").open("a+")
        except own(OSError):
            continue
        try:
            with suppress_own(OSError):  # some network file systems have no locks
                fcntl.lockf(cache, fcntl.LOCK_EX)
            cache.seek(0)
            yield cache
        finally:
            with suppress_own(OSError):
                cache.close()
        return
    yield io.StringIO()

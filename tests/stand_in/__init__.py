"""Builds the library that stands in for CUDA and NCCL, and gives the environments that load it. See README.md."""

import atexit
import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

# An all-reduce of so many elements gets this fault. calls.c has the same numbers.
NEVER_ENDS, GIVEN_UP, KILLS = 1001, 1002, 1003


@functools.cache
def folder(without=None):
    """Holds the library under each name that it goes by, until this process ends. It may lack one function."""
    built = Path(tempfile.mkdtemp(prefix="stand-in-"))
    atexit.register(shutil.rmtree, built, ignore_errors=True)
    sources = sorted(Path(__file__).parent.glob("*.c"))
    # -Bsymbolic keeps its own calls within it, in a process that has the real libraries too.
    options = ["-shared", "-fPIC", "-pthread", "-Wall", "-Wl,-Bsymbolic"]
    options += [f"-D{without}=absent"] if without else []
    subprocess.run(["cc", *options, *sources, "-o", built / "libnccl.so.2", "-ldl"], check=True)
    for name in ("libcuda.so", "libcuda.so.1"):
        (built / name).symlink_to("libnccl.so.2")
    return built


def for_replay():
    """The environment for a program that loads the driver and NCCL itself. No rank waits for another's ops."""
    return {"LD_LIBRARY_PATH": folder(), "COMMTRACE_NCCL": folder(), "STAND_IN_MAIL": tempfile.mkdtemp(dir=folder())}


def with_data():
    """Likewise, but data moves, so an op completes only once all its ranks have reached it."""
    return for_replay() | {"STAND_IN_DATA": 1}


def for_torch(gpus=4):
    """The environment for a CUDA build of torch, which is linked with the real libraries."""
    return with_data() | {"LD_PRELOAD": folder() / "libnccl.so.2", "STAND_IN_GPUS": "abcdefghijklmnop"[:gpus]}


def read_log(path, *functions):
    """The entries of a STAND_IN_LOG, all or those of some functions."""
    entries = map(json.loads, Path(path).read_text().splitlines() if Path(path).exists() else [])
    return [entry for entry in entries if not functions or entry["function"] in functions]

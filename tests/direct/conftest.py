import sys
import textwrap

import pytest

import stand_in
from support import JOBS

PRELUDE = f"""
import ctypes, os, sys
sys.path.insert(0, {str(JOBS)!r})
from pynccl import Nccl
cuda, nccl, stream = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL), Nccl(), ctypes.c_void_p()
cuda.cuCtxSetCurrent(1)
cuda.cuStreamCreate(ctypes.byref(stream), 0)
def call(name, comm, other=0, count=8, dtype=7):
    nccl("standInCall", name.encode(), count, dtype, other, comm, stream)
def ranks(numbers):
    for rank in numbers:
        if os.fork() == 0:
            return rank
    sys.exit(any([os.wait()[1] for _ in numbers]))
"""


@pytest.fixture
def stand_ins():
    """A folder with libraries that pass for NCCL and the CUDA driver."""
    return stand_in.folder()


@pytest.fixture
def job(stand_ins, tmp_path):
    """Gives the command and environment that record a script into `tmp_path`."""

    def make(script, **env):
        recording = {"COMMTRACE_DIR": tmp_path, "COMMTRACE_NCCL_DIRECT": 1, "LD_LIBRARY_PATH": stand_ins}
        return [sys.executable, "-c", PRELUDE + textwrap.dedent(script)], recording | env

    return make

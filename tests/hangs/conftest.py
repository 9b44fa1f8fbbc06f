import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from diagnoses import HANG_TIMEOUT_S, forked
from support import run, torchrun

# How the other ranks go down after a crash depends on the launcher, so these run under the usual one.
BY_TORCHRUN = ("killed", "ragged_gather", "raises", "terminated")


@dataclass
class Recording:
    trace: Path
    result: "subprocess.CompletedProcess[str]"


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    """Record a job under a hang timeout, once for all the tests that ask for it."""

    @functools.cache
    def record(job, name, backend, *flags, ranks=4):
        trace = tmp_path_factory.mktemp(name) / "trace.msgpack"
        command = (torchrun if name in BY_TORCHRUN and not flags else forked)(
            job, name, "--backend", backend, *flags, ranks=ranks
        )
        # A job that is expected to finish must not be taken for hung on a busy machine.
        timeout = 120 if "--fixed" in flags or job == "workloads.py" else HANG_TIMEOUT_S[backend]
        result = run(["commtrace", "record", "-o", trace, "--hang-timeout", timeout, "--", *command], status=None)
        assert trace.exists(), result.stderr
        return Recording(trace, result)

    return record

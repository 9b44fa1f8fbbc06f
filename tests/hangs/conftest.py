import fcntl
import os
import pickle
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
    """Record a job under a hang timeout, once for all the tests that ask for it, in whichever of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "recordings"

    def record(job, name, backend, *flags, ranks=4):
        folder = shared / "-".join(map(str, [job, name, backend, *flags, ranks]))
        folder.mkdir(parents=True, exist_ok=True)
        trace = folder / "trace.msgpack"
        with (folder / "result.pickle").open("a+b") as saved:
            fcntl.flock(saved, fcntl.LOCK_EX)
            saved.seek(0)
            if earlier := saved.read():
                return Recording(trace, pickle.loads(earlier))
            trace.unlink(missing_ok=True)
            launcher = torchrun if name in BY_TORCHRUN and not flags else forked
            command = launcher(job, name, "--backend", backend, *flags, ranks=ranks)
            # A job that is expected to finish must not be taken for hung on a busy machine.
            timeout = 120 if "--fixed" in flags or job == "workloads.py" else HANG_TIMEOUT_S[backend]
            result = run(["commtrace", "record", "-o", trace, "--hang-timeout", timeout, "--", *command], status=None)
            assert trace.exists(), result.stderr
            pickle.dump(result, saved)
        return Recording(trace, result)

    return record

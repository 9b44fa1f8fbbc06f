import pytest

import stand_in
from diagnoses import forked
from support import fork_server, run


@pytest.fixture(scope="session")
def server():
    """Imports torch once, with the stand-in loaded."""
    with fork_server(stand_in.for_torch()) as env:
        yield env


@pytest.fixture
def record(server, tmp_path):
    """Records a job of four ranks on the stand-in, and gives its trace and the log of its NCCL calls."""

    def record(job, *args, options=(), status=0, **env):
        trace, log = tmp_path / "trace.msgpack", tmp_path / "job.log"
        env = server | stand_in.for_torch() | {"STAND_IN_LOG": log} | env
        run(["commtrace", "record", "-o", trace, *options, "--", *forked(job, *args)], env, status=status, timeout=120)
        return trace, log

    return record

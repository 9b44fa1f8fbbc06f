import pytest

import stand_in
from diagnoses import forked
from support import run


@pytest.fixture
def record(stand_in_server, tmp_path):
    """Records a job of four ranks on the stand-in, and gives its trace and the log of its NCCL calls."""

    def record(job, *args, options=(), status=0, **env):
        trace, log = tmp_path / "trace.msgpack", tmp_path / "job.log"
        env = stand_in_server | stand_in.for_torch() | {"STAND_IN_LOG": log} | env
        run(["commtrace", "record", "-o", trace, *options, "--", *forked(job, *args)], env, status=status, timeout=120)
        return trace, log

    return record

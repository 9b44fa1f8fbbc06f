import json

import pytest

from stand_in import for_replay, read_log
from support import run


@pytest.fixture
def replay(tmp_path):
    """Replays a program or a trace on the stand-in. Gives the result, standard error, and the stand-in's log."""

    def replay(trace, *options, status=0, under=(), **env):
        path, log = trace.save(tmp_path) if hasattr(trace, "save") else trace, tmp_path / "calls.log"
        log.unlink(missing_ok=True)
        env = for_replay() | {"STAND_IN_GPUS": "abcd", "STAND_IN_LOG": log, "HOME": tmp_path} | env
        result = run([*under, "replay", path, "--backend", "nccl", "--json", *options], env, status=status)
        return json.loads(result.stdout or "null"), result.stderr, lambda *functions: read_log(log, *functions)

    return replay

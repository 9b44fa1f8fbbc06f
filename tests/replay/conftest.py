import json
from pathlib import Path

import pytest

from support import processes_using, run


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_in")
    run(["cc", "-shared", "-fPIC", Path(__file__).with_name("stand_in.c"), "-o", folder / "libnccl.so.2"])
    (folder / "libcuda.so").symlink_to("libnccl.so.2")
    return {"LD_LIBRARY_PATH": folder, "COMMTRACE_NCCL": folder}


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Give the stand-in's log so far, as lists of words."""
    log = tmp_path / "calls.log"
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    return lambda: [line.split() for line in log.read_text().splitlines()]


@pytest.fixture
def on_stand_in(stand_in, scratch, tmp_path):
    """Give a replay's result and standard error, once it is seen to leave nothing behind."""

    def replay(program, *options, status, share="processes", **env):
        command = ["replay", program.save(tmp_path), "--backend", "nccl", "--share-gpu", share, "--json", *options]
        result = run(command, stand_in | env | {"TMPDIR": scratch}, status=status)
        assert (processes_using(scratch), list(scratch.iterdir())) == ([], [])
        return json.loads(result.stdout), result.stderr

    return replay

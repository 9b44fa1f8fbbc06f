import functools
import json

import pytest

from stand_in import for_replay, read_log
from support import processes_using, run


@pytest.fixture
def stand_in():
    """The environment in which the stand-in plays CUDA and NCCL."""
    return for_replay()


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Gives the entries that the stand-in has logged so far for some functions."""
    log = tmp_path / "calls.log"
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    return functools.partial(read_log, log)


@pytest.fixture
def on_stand_in(stand_in, scratch, tmp_path):
    """Give a replay's result and standard error, once it is seen to leave nothing behind."""

    def replay(program, *options, status, share="processes", **env):
        command = ["replay", program.save(tmp_path), "--backend", "nccl", "--share-gpu", share, "--json", *options]
        result = run(command, stand_in | env | {"TMPDIR": scratch}, status=status)
        assert (processes_using(scratch), list(scratch.iterdir())) == ([], [])
        return json.loads(result.stdout), result.stderr

    return replay


@pytest.fixture
def mpirun():
    """The start of a command that runs two processes under Open MPI, on loopback alone."""
    command = ["env", "OMPI_MCA_oob_tcp_if_include=lo", "PRTE_MCA_prte_if_include=lo", "OMPI_MCA_plm_rsh_agent=false"]
    command += ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    if "No network interfaces were found" in run([*command, "true"], status=None).stderr:
        pytest.skip("needs Open MPI 4: this mpirun refuses to keep to loopback")
    return command

import json
from pathlib import Path

import pytest

from support import processes_using, run


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    return build_stand_in("stand_in.c", tmp_path_factory.mktemp("stand_in"))


@pytest.fixture(scope="session")
def stand_in_with_data(tmp_path_factory):
    return build_stand_in("stand_in_with_data.c", tmp_path_factory.mktemp("stand_in_with_data"))


def build_stand_in(source, folder):
    """Gives the environment in which it plays CUDA and NCCL."""
    run(["cc", "-shared", "-fPIC", Path(__file__).with_name(source), "-o", folder / "libnccl.so.2"])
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


@pytest.fixture
def mpirun():
    """The start of a command that runs two processes under Open MPI, on loopback alone."""
    command = ["env", "OMPI_MCA_oob_tcp_if_include=lo", "PRTE_MCA_prte_if_include=lo", "OMPI_MCA_plm_rsh_agent=false"]
    command += ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    if "No network interfaces were found" in run([*command, "true"], status=None).stderr:
        pytest.skip("needs Open MPI 4: this mpirun refuses to keep to loopback")
    return command

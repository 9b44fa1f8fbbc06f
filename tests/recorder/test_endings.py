"""The trace says how a rank ended, and the rank ends just as it would have."""

import json
import subprocess
from pathlib import Path
from signal import SIGABRT, SIGHUP, SIGINT, SIGKILL, SIGSEGV, SIGTERM

import pytest

import commtrace
from support import python, run
from traces import site_of

ERROR = "ValueError: bad batch"

# The process's status, and then the trace's state, exit code, signal and exception.
ENDINGS = {
    "returns": (0, "finished", None, None, None),
    "exit_0": (0, "finished", None, None, None),
    "exit_3": (3, "died", 3, None, None),
    "hard_exit_0": (0, "finished", None, None, None),
    "hard_exit_5": (5, "died", 5, None, None),
    "exception": (1, "died", 1, None, ERROR),
    "exit_while_handling": (4, "died", 4, None, ERROR),
    "own_excepthook": (1, "died", 1, None, ERROR),
    "sigint": (-SIGINT, "died", None, SIGINT, "KeyboardInterrupt"),
    "sigterm": (-SIGTERM, "died", None, SIGTERM, None),
    "sighup": (-SIGHUP, "died", None, SIGHUP, None),
    "sigkill": (-SIGKILL, "died", None, None, None),
    "abort": (-SIGABRT, "died", None, SIGABRT, None),
    "segfault": (-SIGSEGV, "died", None, SIGSEGV, None),
    "faulthandler": (-SIGSEGV, "died", None, SIGSEGV, None),
    "handled_sigterm": (0, "finished", None, SIGTERM, None),
    "ignored_sighup": (0, "finished", None, None, None),
    "process": (0, "finished", None, None, None),
    "failing_process": (1, "died", 1, None, ERROR),
    "failing_spawn": (1, "died", 1, None, ERROR),
}
Job = tuple[Path, "subprocess.CompletedProcess[str]"]


@pytest.fixture(scope="module")
def job(tmp_path_factory: pytest.TempPathFactory) -> Job:
    folder = tmp_path_factory.mktemp("endings")
    return folder, run(python("endings.py"), {"COMMTRACE_DIR": folder})


@pytest.mark.parametrize("name", ENDINGS)
def test_ending(job: Job, name: str) -> None:
    folder, result = job
    pid, status = json.loads(result.stdout)[name]
    (shard,) = folder.glob(f"*-pid{pid}.shard")
    (rank,) = commtrace.load(shard).ranks
    end = rank.end
    assert (status, end.state, end.exit_code, end.signal, end.exception) == ENDINGS[name]
    assert [op.kind for op in rank.ops] == ["all_reduce"]
    if end.exception == ERROR:
        assert f"endings.py:{end.traceback[0].line}" == site_of("endings.py", "# the error")


def test_the_jobs_own_reports_still_appear(job: Job) -> None:
    assert f"[rank0]: {ERROR}" in job[1].stderr
    assert job[1].stderr.count("Fatal Python error: Segmentation fault") == 1
    assert "commtrace:" not in job[1].stderr

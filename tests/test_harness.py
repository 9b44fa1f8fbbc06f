"""The tests' own fork server: its jobs are recorded, signalled and ended as new processes are."""

import signal
from pathlib import Path

import pytest

import commtrace
from support import assert_goes, can_fork, run, started, torchrun, warm

pytestmark = pytest.mark.skipif(not can_fork(), reason="needs the fork server")

IS_FORKED = "import sys; print('torch' in sys.modules)"
FAMILY = """
import os, signal, time
if os.fork() == 0:
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print("child ended"), os._exit(0)))
    print(os.getppid(), os.getpid())
time.sleep(600)
"""


def test_a_job_has_its_clients_arguments_folder_and_environment(tmp_path):
    (tmp_path / "job.py").write_text(f"{IS_FORKED}; import os; print(*sys.argv, os.getcwd(), os.environ['WORD'])")
    printed = run(warm("job.py", "-c", 7), {"WORD": "hello"}, cwd=tmp_path).stdout
    assert printed.split() == ["True", "job.py", "-c", "7", str(tmp_path), "hello"]


@pytest.mark.parametrize(
    ("code", "status"),
    [("pass", 0), ("exit(7)", 7), ("1 / 0", 1), ("import os; os.kill(os.getpid(), 9)", -9)],
)
def test_the_client_ends_as_its_job_does(code, status):
    run(warm("-c", code), status=status)


@pytest.mark.parametrize("before", [["env", "LD_LIBRARY_PATH=/nowhere"], ["prlimit", "--fsize=100000"]])
def test_what_a_fork_cannot_take_on_gets_a_new_process(before):
    assert run([*before, *warm("-c", IS_FORKED)]).stdout == "False\n"


def test_jobs_under_record_and_ranks_under_torchrun_are_forks(tmp_path):
    (tmp_path / "job.py").write_text("import os, sys; os.write(1, b'%d' % ('torch' in sys.modules))")
    job = torchrun(tmp_path / "job.py", ranks=2)
    assert run(["commtrace", "record", "-o", tmp_path / "trace.msgpack", "--", *job]).stdout == "11"


def test_the_recorder_starts_in_the_jobs_that_ask_for_it(tmp_path):
    code = "import sys, torch.distributed as d; d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)"
    code += "; d.barrier(); d.destroy_process_group(); print('commtrace' in sys.modules)"
    assert [run(warm("-c", code), env).stdout for env in ({"COMMTRACE_DIR": tmp_path}, {})] == ["True\n", "False\n"]
    assert [op.kind for op in commtrace.load(tmp_path).ops] == ["barrier"]


def test_a_client_that_is_told_to_stop_outlasts_its_job():
    with started(warm("-c", FAMILY)) as job:
        job.until(lambda: job.result().stdout.endswith("\n"))
        job.process.terminate()
        assert job.process.wait(60) == -signal.SIGTERM
        assert job.result().stdout.endswith("child ended\n")


def test_a_client_that_is_killed_takes_its_job_along():
    with started(warm("-c", FAMILY)) as job:
        job.until(lambda: job.result().stdout.endswith("\n"))
        family = [Path("/proc", pid) for pid in job.result().stdout.split()]
        assert [process.exists() for process in family] == [True, True]
    assert_goes(lambda: [process for process in family if process.exists()])

"""`check` on the shards of a job that is still there, or that was ended from outside."""

import json
import os
import signal

import pytest

import commtrace
from diagnoses import check, forked, marked_site, verdicts
from support import run, started, torchrun
from traces import load_if_there


def all_have_stalled(folder):
    trace = load_if_there(folder)
    return trace and all(len(rank.ops) >= 4 and rank.events("stall") for rank in trace.ranks)


def pids(folder):
    return [rank.events("process")[0]["pid"] for rank in commtrace.load(folder).ranks]


def have_died(folder, ranks):
    ends = [rank.end.state for rank in commtrace.load(folder).ranks]
    return all(ends[rank] == "died" for rank in ranks)


def test_a_hanging_job_keeps_its_diagnosis_through_sigkill(tmp_path):
    env = {"COMMTRACE_DIR": tmp_path, "COMMTRACE_HANG_TIMEOUT": 4}
    with started(forked("faults.py", "stalled_in_mesh"), env) as job:
        job.until(lambda: all_have_stalled(tmp_path) and verdicts(tmp_path) == [("rank_stalled", "error", [3])])
        ranks = pids(tmp_path)
        # Stopped ranks cannot see each other go, just as under a scheduler's SIGKILL of all.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in ranks:
                os.kill(pid, number)
        job.until(lambda: have_died(tmp_path, range(4)))
    (finding,) = check(tmp_path)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("rank_stalled", [3])
    assert finding["site"] == marked_site("faults.py", "stalled_in_mesh")
    assert run(["commtrace", "check", tmp_path, "--hosts"], status=3).stdout == os.uname().nodename + "\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_healthy_job_that_is_stopped_is_interrupted_and_replays(tmp_path, number):
    with started(torchrun("more_faults.py", "endless", ranks=3), {"COMMTRACE_DIR": tmp_path}) as job:
        job.until(lambda: job.result().stdout.count("step") > 60)
        job.process.send_signal(number)
        job.process.wait(60)
    assert verdicts(tmp_path) == [("interrupted", "warning", [])]
    replay = json.loads(run(["replay", tmp_path, "--backend", "cpu", "--json"]).stdout)
    assert replay["status"] == "completed"
    assert replay["ops_replayed"] >= 57

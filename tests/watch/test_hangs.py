"""`watch` names a hang's rank and line while the job hangs, and raises nothing for a job that only pauses."""

import contextlib
import json
import os
import signal
import time
from datetime import datetime
from pathlib import Path

import pytest

from corpus.jobs import faults
from diagnoses import assert_cause, forked, marked_sites
from hosts import hosts, rank_variables
from support import freezing_library, python, started
from traces import site_of
from watching import ALARMS, watching

STALL_TIMEOUT_S = 8
SHORT = ("last_stage_skips", "heartbeat_goes_on", "killed")
ALL = [job for script in ("faults", "harder_faults") for job in faults(script) if job.backend in job.expected["seen"]]


def cases(*seen, short=SHORT):
    def marks(job):
        return pytest.mark.gpu if job.backend != "gloo" else () if job.name in short else pytest.mark.long

    return [pytest.param(job, id=job.id, marks=marks(job)) for job in ALL if job.expected["seen"][job.backend] in seen]


def seconds_of(event):
    return datetime.fromisoformat(event["time"].replace("Z", "+00:00")).timestamp()


@pytest.mark.parametrize("job", cases("hangs", "crashes"))
def test_a_hang_or_a_crash_gets_its_rank_and_line(tmp_path, job):
    """Only a stall has a timeout within the test's reach, so any other hang must be proved."""
    timeout = STALL_TIMEOUT_S if "rank_stalled" in job.expected["kinds"] else 3600
    with (
        watching(tmp_path / "shards", "--hang-timeout", timeout) as watcher,
        started(forked(*job.arguments), {"COMMTRACE_DIR": tmp_path / "shards"}),
    ):
        assert watcher.status() == 3
        (hang,) = watcher.events("hang")
        start, waits = watcher.events()[0], watcher.events("waiting")
    assert (start["event"], start["world"], start["world_size"]) == ("started", hang["world"], 4)
    assert hang["finding"] == hang["findings"][0]
    assert_cause(hang["findings"], job.expected, marked_sites(f"{job.script}.py", job.name))
    if job.name == "heartbeat_goes_on":
        assert seconds_of(hang) - seconds_of(start) > STALL_TIMEOUT_S - 1
        assert [it["finding"]["culprits"] for it in waits][-1:] == [[2]]


@pytest.mark.parametrize("job", cases("hangs", "crashes", "finishes", short=["skipped_step"]))
def test_a_healthy_twin_raises_nothing(tmp_path, job):
    with watching(tmp_path) as watcher, started(forked(*job.twin.arguments), {"COMMTRACE_DIR": tmp_path}):
        assert watcher.status() == 0
        assert (watcher.events(*ALARMS), watcher.events()[-1]["state"]) == ([], "finished")


@pytest.mark.parametrize("seconds", [7, pytest.param(60, marks=pytest.mark.long)])
def test_a_checkpoint_is_a_wait_also_after_an_error_that_the_job_ran_on_with(tmp_path, seconds):
    job = forked("watched.py", tmp_path, "--wrong-dtype", ranks=3)
    with watching(tmp_path / "shards") as watcher, started(job, {"COMMTRACE_DIR": tmp_path / "shards"}):
        finding = watcher.event("finding")["finding"]
        assert (finding["kind"], finding["culprits"]) == ("dtype_mismatch", [1])
        (tmp_path / "checkpoint").touch()
        time.sleep(seconds)
        (tmp_path / "stop").touch()
        (tmp_path / "checkpoint").unlink()
        assert (watcher.status(), len(watcher.events(*ALARMS))) == (0, 1)


@pytest.mark.long
def test_a_long_checkpoint_raises_nothing_and_its_rank_and_line_are_shown(tmp_path):
    job = forked("watched.py", tmp_path, ranks=3)
    with watching(tmp_path / "shards") as watcher, started(job, {"COMMTRACE_DIR": tmp_path / "shards"}):
        watcher.running.until(lambda: any(it.get("steps", 0) > 10 for it in watcher.events("progress")))
        (tmp_path / "checkpoint").touch()
        time.sleep(60)
        (tmp_path / "checkpoint").unlink()
        time.sleep(6)
        (tmp_path / "stop").touch()
        assert (watcher.status(), watcher.events(*ALARMS, "slowdown")) == (0, [])
        (finding,) = (it["finding"] for it in watcher.events("waiting"))
    assert (finding["culprits"], finding["site"]) == ([0], site_of("watched.py", "# saves"))


@pytest.mark.parametrize(
    "way", ["unmarked", *(pytest.param(way, marks=pytest.mark.long) for way in ("queue", "polls", "socket"))]
)
def test_an_idle_server_raises_nothing(tmp_path, way):
    server = forked("small_server.py", way, "idles", ranks=2)
    with watching(tmp_path, "--hang-timeout", 4) as watcher, started(server, {"COMMTRACE_DIR": tmp_path}):
        watcher.event("progress", 1, state="idle")
        assert (watcher.events(*ALARMS, "waiting"), watcher.running.process.poll()) == ([], None)


def test_the_command_gets_the_finding_and_the_hosts_as_data_at_each_restart(tmp_path):
    shards, mark = tmp_path / "shards", "$(touch spliced); `touch spliced`"
    command = (
        'cat >> findings; echo "$COMMTRACE_HOSTS|$COMMTRACE_CULPRIT_HOSTS|$COMMTRACE_JOB_ID" | tee -a hosts; false'
    )
    env = {"COMMTRACE_DIR": shards, "SLURM_JOB_ID": mark}
    with watching(shards, "--follow", "--on-hang", command, cwd=tmp_path) as watcher:
        for number, name in enumerate(["skipped_step", "killed"]):
            with started(forked("faults.py", name), env):
                watcher.event("hang", number)
        with started(forked("faults.py", "killed", "--fixed"), env):
            watcher.event("finished", 2)
        watcher.running.until(lambda: watcher.running.result().stderr.count("--on-hang ended with exit status: 1") == 2)
        hangs, starts = watcher.events("hang"), watcher.events("started")
        assert [it["state"] for it in watcher.events("finished")] == ["failed", "failed", "finished"]
        assert (len({it["world"] for it in starts}), watcher.running.process.poll()) == (3, None)
    assert list(map(json.loads, (tmp_path / "findings").read_text().splitlines())) == [it["finding"] for it in hangs]
    host, job_id = hangs[0]["finding"]["processes"][0]["host"], starts[0]["job_id"]
    assert (tmp_path / "hosts").read_text().splitlines() == [f"|{host}|{job_id}", f"{host}|{host}|{job_id}"]
    assert (mark in job_id, (tmp_path / "spliced").exists()) == (True, False)

    # A watcher that comes late goes by the last world.
    with watching(shards) as late:
        assert (late.status(), {it["world"] for it in late.events()}) == (0, {starts[2]["world"]})


@pytest.mark.long
@pytest.mark.parametrize("name", ["skipped_step", "stalled_in_mesh"])
def test_ranks_on_other_hosts_are_followed_through_their_spools(tmp_path, name):
    (job,) = (job for job in ALL if job.name == name)
    env = {"COMMTRACE_DIR": tmp_path / "shards", "COMMTRACE_SPOOL": tmp_path}
    with hosts(4) as nodes, contextlib.ExitStack() as stack:
        watcher = stack.enter_context(watching(tmp_path / "shards", "--hang-timeout", 20))
        for rank, node in enumerate(nodes):
            stack.enter_context(started(node.runs(*python(*job.arguments)), env | rank_variables(nodes, rank)))
        assert watcher.status() == 3
        (hang,) = watcher.events("hang")
    assert_cause(hang["findings"], job.expected, marked_sites("faults.py", name))
    assert hang["hosts"] == (["host3"] if name == "stalled_in_mesh" else [])


@pytest.mark.long
def test_a_host_that_dies_is_named_and_a_job_that_is_cut_off_is_not_hung(tmp_path):
    shards, gate, shim = tmp_path / "shards", tmp_path / "frozen", freezing_library(tmp_path)
    env = {"COMMTRACE_DIR": shards, "COMMTRACE_SPOOL": tmp_path}
    frozen = ["env", f"LD_PRELOAD={shim}", f"FROZEN_FOLDER={shards}", f"FROZEN_WHILE={gate}"]
    with hosts(3) as nodes, contextlib.ExitStack() as stack:
        watcher = stack.enter_context(watching(shards, "--hang-timeout", 10, "--follow"))
        for rank, node in enumerate(nodes):
            command = node.runs(*frozen, *python("watched.py", tmp_path))
            last = stack.enter_context(started(command, env | rank_variables(nodes, rank)))
        watcher.running.until(lambda: any(it.get("steps", 0) > 3 for it in watcher.events("progress")))
        gate.touch()
        assert watcher.event("finished")["state"] == "lost"
        gate.unlink()
        watcher.running.until(lambda: [it["event"] for it in watcher.events()][-2:] == ["started", "progress"])
        assert watcher.events("hang") == []

        (pid,) = Path(f"/proc/{last.process.pid}/task/{last.process.pid}/children").read_text().split()
        os.kill(int(pid), signal.SIGSTOP)
        hang = watcher.event("hang")
    assert (hang["finding"]["culprits"], hang["hosts"]) == ([2], ["host2"])

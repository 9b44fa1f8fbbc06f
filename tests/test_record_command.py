"""`commtrace record` as a wrapper: its command's status, signals, worlds and leftovers."""

import os
import signal
import sys

import pytest

from programs import show
from support import run, started

ONE_RANK = """
import atexit, sys, time, torch, torch.distributed as dist
atexit.register(time.sleep, 0.2)  # for gloo to free its last tensor before Python shuts down
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(int(sys.argv[1])):
    dist.all_reduce(torch.ones(4))
"""


def record(folder, *command):
    return ["commtrace", "record", "-o", folder / "trace.msgpack", *command]


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137)])
def test_the_status_is_the_commands_and_an_empty_recording_is_said(tmp_path, script, status):
    result = run(record(tmp_path, "--", "sh", "-c", script), status=status)
    assert "nothing was recorded" in result.stderr
    assert os.listdir(tmp_path) == ["trace.msgpack"]
    assert "is empty" in run(["replay", tmp_path / "trace.msgpack"], status=1).stderr


def test_the_job_does_not_start_if_its_trace_could_not_be_written(tmp_path):
    touch = ["--", "touch", tmp_path / "ran"]
    assert "cannot write" in run(record(tmp_path / "missing", *touch), status=1).stderr
    (tmp_path / "trace.msgpack").write_text("earlier")
    assert "--force" in run(record(tmp_path, *touch), status=1).stderr
    assert os.listdir(tmp_path) == ["trace.msgpack"]


def test_a_command_that_does_not_exist(tmp_path):
    assert "cannot run" in run(record(tmp_path, "--", tmp_path / "nothing"), status=1).stderr
    assert os.listdir(tmp_path) == []


def test_sigterm_reaches_the_job_and_the_trace_is_written(tmp_path):
    script = ONE_RANK + "print('ready', flush=True); time.sleep(600)"
    with started(record(tmp_path, "--", sys.executable, "-c", script, 3)) as running:
        running.until(lambda: "ready" in running.result().stdout)
        running.process.send_signal(signal.SIGTERM)
        assert running.process.wait(60) == 128 + signal.SIGTERM
    (rank,) = show(tmp_path / "trace.msgpack")["ranks"]
    assert (rank["ops"], rank["end"]["signal"]) == ({"all_reduce": 3}, signal.SIGTERM)


def test_each_world_gets_a_trace(tmp_path):
    shards = tmp_path / "shards"
    twice = ["sh", "-c", '"$0" -c "$1" 1 && "$0" -c "$1" 2', sys.executable, ONE_RANK]
    run(record(tmp_path, "--dir", shards, "--", *twice))
    counts = [show(tmp_path / name)["ranks"][0]["ops"] for name in ("trace.world1.msgpack", "trace.msgpack")]
    assert counts == [{"all_reduce": 1}, {"all_reduce": 2}]

    assert "holds 2 worlds, and this is number 2, the last" in run(["commtrace", "show", shards]).stderr
    run(["commtrace", "merge", shards, "--world", 2, "-o", tmp_path / "merged.msgpack"])
    assert (tmp_path / "merged.msgpack").read_bytes() == (tmp_path / "trace.msgpack").read_bytes()

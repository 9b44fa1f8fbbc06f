"""`watch` with odd folders and options, and a job whose watcher or folder fails."""

import socket
import time
from pathlib import Path

import pytest

from diagnoses import forked, verdicts
from support import freezing_library, run, started
from watching import watching

GENERATOR = Path(__file__).parents[2] / "target/debug/generate"


def test_a_file_a_bad_address_and_a_taken_port_are_refused(tmp_path):
    (tmp_path / "file").touch()
    assert "needed a folder of shards" in run(["commtrace", "watch", tmp_path / "file"], status=1).stderr
    assert "needed a port" in run(["commtrace", "watch", tmp_path, "--listen", "70000"], status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refusal = run(["commtrace", "watch", tmp_path, "--listen", f":{port}"], status=1).stderr
    assert f"cannot listen at 127.0.0.1:{port}" in refusal


def generate(folder, ranks, hang):
    if not GENERATOR.exists():
        pytest.skip("needs the debug build of benchmarks/generator")
    run([GENERATOR, folder, "--shards", f"--ranks={ranks}", "--ops=40", "--pp=2", "--members-only", f"--hang={hang}"])


def test_a_job_that_hung_before_is_reported_as_text_and_stray_files_change_nothing(tmp_path):
    generate(tmp_path / "shards", 32, "skip")
    (tmp_path / "shards/empty.shard").touch()
    (tmp_path / "shards/junk-rank0-pid1.shard").write_bytes(b"junk" * 50_000)
    (tmp_path / "shards/folder.shard").mkdir()
    result = run(["commtrace", "watch", tmp_path / "shards", "--on-hang", "echo $COMMTRACE_CULPRIT_HOSTS"], status=3)
    assert "hang: missing_op on rank 5 at train.py:56" in result.stdout
    assert (result.stderr, "\x1b" in result.stdout) == ("node0000\n", False)


@pytest.mark.parametrize("ranks", [64, pytest.param(10_000, marks=pytest.mark.long)])
def test_metrics_do_not_grow_with_the_ranks_and_an_old_hang_runs_no_command(tmp_path, ranks):
    generate(tmp_path / "shards", ranks, "stall")
    with watching(tmp_path / "shards", "--listen", 0, "--on-hang", "touch ran", cwd=tmp_path) as watcher:
        watcher.event("finished")
        assert (watcher.value("hung"), watcher.value("ranks"), watcher.value("hangs_total")) == (1, ranks, 1)
        assert [(it["rank"], it["host"]) for it, _ in watcher.samples("culprit")] == [("5", "node0000")]
        assert sum(not line.startswith("#") for line in watcher.get("/metrics")[1].splitlines()) < 40
        assert (watcher.get("/other")[0], (tmp_path / "ran").exists()) == (404, False)


@pytest.mark.parametrize("seconds", [8, pytest.param(32, marks=pytest.mark.long)])
def test_a_killed_watcher_and_a_stalled_folder_leave_the_job_unharmed_and_raise_no_hang(tmp_path, seconds):
    shards, gate, shim = tmp_path / "shards", tmp_path / "frozen", freezing_library(tmp_path)
    frozen = {"LD_PRELOAD": shim, "FROZEN_FOLDER": shards, "FROZEN_WHILE": gate}
    env = frozen | {"COMMTRACE_DIR": shards, "COMMTRACE_SPOOL": tmp_path}
    options = ["--listen", 0, "--hang-timeout", 4]
    with (
        started(forked("watched.py", tmp_path, ranks=2), env) as job,
        watching(shards, *options, env=frozen) as blocked,
        watching(shards, *options) as starved,
    ):
        with watching(shards) as killed:
            killed.event("progress", 1, state="running")
        gate.touch()
        starved.event("progress", state="silent")
        blocked.running.until(lambda: blocked.value("poll_age_seconds") > seconds)
        assert blocked.get("/healthz")[0] == (503 if seconds > 30 else 200)
        (tmp_path / "slow").touch()
        step = int(job.until(lambda: job.result().stdout))
        gate.unlink()
        for watcher in (blocked, starved):
            watcher.running.until(lambda watcher=watcher: watcher.value("steps_total") > step)
        time.sleep(1)
        (tmp_path / "stop").touch()
        for watcher in (blocked, starved):
            watcher.event("finished", state="finished")
            assert watcher.events("hang") == []
        assert job.process.wait(60) == 0
    assert [it for it in verdicts(shards) if it[1] == "error"] == []

"""The shards' folder is removed while the job runs."""

import shutil
import sys

import pytest

import commtrace
from support import run, started, warm
from traces import load_if_there

JOB = """
import atexit, os, sys, time, torch, torch.distributed as dist
atexit.register(time.sleep, 0.2)  # for gloo to free its last tensor before Python shuts down
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for count, gate in enumerate(sys.argv[1:], 1):
    dist.all_reduce(torch.ones(count))
    while not os.path.exists(gate):
        time.sleep(0.01)
dist.all_reduce(torch.ones(9))
"""

REMOVES_THE_FIRST_COPY = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int rename(const char *from, const char *to) {
    static int copies;
    return strstr(to, ".shard") && copies++ == 0 ? unlink(from) : renameat(AT_FDCWD, from, AT_FDCWD, to);
}
"""


def counts(path):
    trace = load_if_there(path)
    return trace and [op.in_count for op in trace.ops]


def remove(folder):
    """In one step, since the rank may be writing it again already."""
    shutil.rmtree(folder.rename(folder.with_name("removed")))


@pytest.mark.parametrize("spool", ["off", "on"])
def test_the_rank_warns_once_and_writes_its_shard_again(tmp_path, scratch, spool):
    folder, gates = tmp_path / "shards", [tmp_path / "first", tmp_path / "second"]
    env = {"COMMTRACE_DIR": folder, "COMMTRACE_SPOOL": spool, "TMPDIR": scratch}
    with started(warm("-c", JOB, *gates), env) as running:
        for so_far, gate in zip(([1], [1, 2]), gates, strict=True):
            running.until(lambda so_far=so_far: counts(folder) == so_far)
            remove(folder)
            gate.touch()
        assert running.process.wait(120) == 0
        (warning,) = (line for line in running.result().stderr.splitlines() if line.startswith("commtrace:"))
    assert "was removed while the job ran" in warning
    assert (counts(folder), commtrace.load(folder).ranks[0].end.state) == ([1, 2, 9], "finished")


def test_a_copy_that_is_removed_as_soon_as_it_appears(tmp_path, scratch):
    folder, gate, shim = tmp_path / "shards", tmp_path / "gate", tmp_path / "shim.so"
    (source := tmp_path / "shim.c").write_text(REMOVES_THE_FIRST_COPY)
    run(["cc", "-shared", "-fPIC", "-o", shim, source])
    env = {"COMMTRACE_DIR": folder, "COMMTRACE_SPOOL": "on", "TMPDIR": scratch, "LD_PRELOAD": shim}
    with started([sys.executable, "-c", JOB, gate], env) as running:
        running.until(lambda: counts(folder) == [1])
        gate.touch()
        assert running.process.wait(120) == 0
        assert running.result().stderr.count("was removed while the job ran") == 1
    assert counts(folder) == [1, 9]


def test_record_warns_and_writes_the_whole_trace(tmp_path):
    (out := tmp_path / "out").mkdir()
    folder, gate = out / "commtrace-shards-trace.msgpack", tmp_path / "gate"
    with started(["commtrace", "record", "--", *warm("-c", JOB, gate)], cwd=out) as running:
        running.until(lambda: counts(folder))
        remove(folder)
        gate.touch()
        assert running.process.wait(120) == 0
        assert running.result().stderr.count(f"warning: {folder} was removed while the job ran") == 1
    assert {path.name: counts(path) for path in out.iterdir()} == {"trace.msgpack": [1, 9]}

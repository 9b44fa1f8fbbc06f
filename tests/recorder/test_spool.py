"""Recording to a folder that stops answering."""

import os
import signal
import time

import pytest

import commtrace
from diagnoses import forked, verdicts
from support import freezing_library, run, started

STEPS = 5


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return freezing_library(tmp_path_factory.mktemp("shim"))


class Host:
    def __init__(self, root, shim):
        self.folder, self.gate, self.local = root / "shared", root / "frozen", root / "local"
        self.local.mkdir()
        frozen = {"LD_PRELOAD": shim, "FROZEN_FOLDER": self.folder, "FROZEN_WHILE": self.gate}
        self.env = frozen | {"COMMTRACE_DIR": self.folder, "TMPDIR": self.local}

    def spools(self):
        return list(self.local.glob("commtrace-spool-*/*"))

    def ranks(self):
        """Each rank's state and number of all-reduces, once both have a shard."""
        if len(list(self.folder.glob("*.shard"))) == 2:
            ranks = commtrace.load(self.folder).ranks
            return [(rank.end.state, sum(op.kind == "all_reduce" for op in rank.ops)) for rank in ranks]
        return None


@pytest.fixture
def host(tmp_path, shim):
    return Host(tmp_path, shim)


def pids(running):
    found = [int(line) for line in running.result().stdout.replace("child", "").split()]
    return found if len(found) == 2 else None


def test_a_frozen_folder_holds_up_neither_the_job_nor_its_children_nor_its_end(host):
    host.gate.touch()
    with started(forked("long_run.py", STEPS, "--then", "pause", ranks=2), host.env) as running:
        ranks = running.until(lambda: pids(running))
        assert (host.folder.exists(), len(host.spools())) == (False, 2)
        host.gate.unlink()
        running.until(lambda: host.ranks() == [("running", STEPS)] * 2)

        host.gate.touch()
        children = running.result().stdout.count("child")
        running.until(lambda: running.result().stdout.count("child") > children + 12, timeout=30)
        os.kill(ranks[0], signal.SIGTERM)
        running.process.wait(30)
    # Nothing is lost: a spool is a shard.
    assert [rank.end.signal for rank in commtrace.load(host.spools()[0].parent).ranks] == [signal.SIGTERM] * 2


def test_sigterm_waits_for_the_last_copy(host):
    job = forked("long_run.py", STEPS, "--then", "pause", ranks=2)
    host.gate.touch()
    with started(job, host.env | {"COMMTRACE_SPOOL": "on"}) as running:
        for pid in running.until(lambda: pids(running)):
            os.kill(pid, signal.SIGTERM)
        time.sleep(0.2)
        host.gate.unlink()
        running.process.wait(30)
    assert (host.ranks(), host.spools()) == ([("died", STEPS)] * 2, [])


@pytest.mark.parametrize(
    ("job", "status", "found"),
    [
        ((), 0, []),
        (("--skip", STEPS - 1), 3, [("rank_stalled", "error", [1])]),
        (("--then", "kill"), 1, [("rank_died", "error", [1])]),
    ],
)
def test_a_spooled_job_is_diagnosed_and_leaves_no_spool(host, tmp_path, job, status, found):
    trace = tmp_path / "trace.msgpack"
    record = ["commtrace", "record", "-o", trace, "--dir", host.folder, "--spool", host.local, "--hang-timeout", 2]
    run([*record, "--", *forked("long_run.py", STEPS, *job, ranks=2)], status=status)
    assert (verdicts(trace), host.spools()) == (found, [])
    assert [ops for _, ops in host.ranks()] == [STEPS, STEPS - ("--skip" in job)]

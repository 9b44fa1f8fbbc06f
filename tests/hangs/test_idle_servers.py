"""A server that waits for work is no hang, and a rank that waits for work in a hang is shown as that."""

import os
import signal

import pytest

import commtrace
from diagnoses import check, forked, verdicts
from programs import records, show, why
from support import run, started
from traces import load_if_there, site_of

JOB, TIMEOUT_S = "small_server.py", 2


def recording(folder, way, ending):
    options = ["-o", folder / "trace.msgpack", "--dir", folder / "shards", "--hang-timeout", TIMEOUT_S]
    return ["commtrace", "record", *options, "--", *forked(JOB, way, ending, ranks=2)]


@pytest.mark.parametrize("way", ["queue", "polls", pytest.param("socket", marks=pytest.mark.long), "unmarked"])
def test_a_server_that_waits_for_work_is_no_hang(tmp_path, way):
    shards = tmp_path / "shards"

    def has_idled():
        trace = load_if_there(shards)
        return trace and (trace.ranks[0].end.idle_ns or 0) > (TIMEOUT_S + 2) * 1e9 and trace

    with started(recording(tmp_path, way, "idles")) as job:
        pids = [rank.events("process")[0]["pid"] for rank in job.until(has_idled).ranks]
        (finding,) = check(shards)["findings"]
        assert (finding["kind"], "waiting for work" in finding["message"]) == ("interrupted", True)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                os.kill(pid, number)
        assert job.process.wait(120) != 3
    trace = tmp_path / "trace.msgpack"
    assert verdicts(trace) == [("interrupted", "warning", [])]
    summary = show(trace)
    assert [(it["phase"], it["steps"]) for it in summary["step_kinds"]] == [("prefill", 3), ("decode", 15)]
    assert all(rank["idle_s"] > 0.4 and rank["idle_at_end_s"] > TIMEOUT_S for rank in summary["ranks"])
    assert why(trace)["step_kinds"][0]["phase"] == "prefill"


@pytest.mark.parametrize("way", ["queue", "polls", pytest.param("socket", marks=pytest.mark.long)])
def test_a_rank_that_waits_for_work_while_its_peer_is_stuck_is_named(tmp_path, way):
    run(recording(tmp_path, way, "skips"), status=3)
    trace, small = tmp_path / "trace.msgpack", tmp_path / "small.msgpack"
    run(["commtrace", "minimize", trace, "-o", small])
    for (finding,) in (check(it)["findings"] for it in (trace, small)):
        assert (finding["kind"], finding["culprits"]) == ("missing_op", [1])
        assert finding["site"] == site_of(JOB, "# reduces")
        assert "waits for work on the message queue" in " ".join([finding["message"], *finding["details"]])
    assert records(small, "end")[1]["idle_ns"] == commtrace.load(trace).ranks[1].end.idle_ns


@pytest.mark.parametrize(("way", "ending"), [("queue", "stalls"), ("queue", "strays"), ("polls", "strays")])
def test_a_rank_that_stops_outside_its_wait_has_stalled(tmp_path, way, ending):
    run(recording(tmp_path, way, ending), status=3)
    (finding,) = check(tmp_path / "trace.msgpack")["findings"]
    assert (finding["kind"], finding["culprits"]) == ("rank_stalled", [1])
    assert finding["site"] == site_of(JOB, "# computes" if ending == "stalls" else "# strays")

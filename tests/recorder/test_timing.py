"""Times from a real GPU."""

import pytest

import commtrace
from diagnoses import forked
from programs import replay, show
from support import run

pytestmark = pytest.mark.gpu


def record(tmp_path, *options):
    trace = tmp_path / "trace.msgpack"
    run(["commtrace", "record", "-o", trace, *options, "--", *forked("timed.py", ranks=2)])
    return trace


def test_ops_waits_and_start_up_are_timed_on_the_device(tmp_path):
    trace = record(tmp_path)
    for rank in commtrace.load(trace).ranks:
        # Each op is queued behind 50 ms of work or more, and waited for at once.
        assert all(op.t_ns + 20_000_000 < op.ready_ns <= op.done_ns for op in rank.ops[1:])
        assert all(wait.stalled_ns > 0 for wait in rank.waits[1:])
        assert [it.get("passed", False) for it in rank.events("reached")] == [False] * 3 * 4
    summary = show(trace)
    assert summary["unused_groups"] == [0, 1]
    assert summary["groups"][2]["options"] == {"max_ctas": "1"}
    assert summary["start_up"][2]["memory_bytes"] > 0

    lazy, eager = (replay(trace, "nccl", "--init", init) for init in ("lazy", "eager"))
    assert lazy["step_ms"] > 40
    assert lazy["start_up"][1]["memory_bytes"] is None
    assert eager["start_up"][1]["memory_bytes"] > 0


def test_timing_off_keeps_host_times_only(tmp_path):
    for rank in commtrace.load(record(tmp_path, "--timing", "off")).ranks:
        assert len(rank.events("done")) == len(rank.ops) == 4
        assert {op.done_ns for op in rank.ops} == {wait.stalled_ns for wait in rank.waits} == {None}
        assert rank.events("reached") == []

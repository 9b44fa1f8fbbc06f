"""Each path through the native hook, in one small job: scripts/test-aarch64.sh runs it under an emulator."""

from pathlib import Path

import pytest

import commtrace
from diagnoses import check
from support import JOBS, python, started
from traces import assert_sound, hook_of, load_if_there, open_calls, site_of

JOB = "native_hook.py"
PATIENCE_S = 1800


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The job's recordings, once both ranks have saved their stacks in the last."""
    folder = tmp_path_factory.mktemp("native")

    def has_stalled():
        trace = load_if_there(folder / "hang")
        return trace and all(rank.events("stall") for rank in trace.ranks) and len(trace.ranks[0].ops) == 2

    with started(python("forked.py", 2, JOBS / JOB, folder), {"COMMTRACE_HANG_TIMEOUT": 3}) as job:
        job.until(has_stalled, PATIENCE_S)
    return folder


def ranks(folder):
    trace = commtrace.load(folder)
    assert_sound(trace, "native")
    assert len(trace.ranks) == 2
    return trace.ranks


def test_ddp_waits_for_its_bucket_through_a_future(folder):
    for rank in ranks(folder / "ddp"):
        buckets = [op for op in rank.ops if op.kind == "all_reduce"]
        assert [(op.in_count, op.site) for op in buckets] == [(20, site_of(JOB, "# the buckets"))] * 2
        assert [wait.key for wait in rank.waits if wait.by_future] == [op.key for op in buckets]


def test_a_future_and_a_poll_are_waits(folder):
    for rank in ranks(folder / "futures"):
        forms = [(op.kind, op.dtype, op.in_count, op.reduce_op, op.root) for op in rank.ops]
        assert forms == [("all_reduce", "int64", 1, "max", None), ("broadcast", "bfloat16", 2, None, 1)]
        assert [(wait.key.seq, wait.by_future) for wait in rank.waits] == [(1, True), (2, False)]


def test_functional_collectives_are_waited_for_from_cpp(folder):
    for rank in ranks(folder / "functional_collectives"):
        assert [(op.kind, op.in_count, op.out_count) for op in rank.ops] == [("all_reduce", 3, 3), ("all_gather", 3, 6)]
        assert [wait.key for wait in rank.waits] == [op.key for op in rank.ops]


def test_a_batch_and_a_receive_from_any_source(folder):
    first, _ = ranks(folder / "messages")
    assert [(op.kind, op.member) for op in first.ops] == [("send", 0), ("recv", 1), ("recv", None)]
    assert [op.peer for op in first.ops] + [source["peer"] for source in first.events("source")] == [1, 1, None, 1]
    assert [(wait.key.seq, wait.member) for wait in first.waits] == [(1, 0), (1, 1), (2, None)]


def test_exceptions_pass_through(folder):
    for rank in ranks(folder / "exceptions"):
        assert [op.kind for op in rank.ops] == [["recv", "send"][rank.rank], "all_gather"]
        assert [it.get("failed", False) for it in rank.events("return")][:2] == [False, True]


def test_a_hang_is_blamed_and_the_stacks_are_read_from_another_thread(folder):
    stuck, absent = commtrace.load(folder / "hang").ranks
    assert (hook_of(stuck), stuck.ops[-1].site) == ("native", site_of(JOB, "# the stuck rank"))
    assert (len(open_calls(stuck)) > 0, open_calls(absent)) == (True, [])
    frames = [frame for thread in absent.events("stall")[-1]["threads"] for frame in thread["frames"]]
    assert site_of(JOB, "# the absent rank") in [f"{Path(it['file']).name}:{it['line']}" for it in frames]
    assert check(folder / "hang")["findings"][0]["culprits"] == [1]

"""torch's real NCCL backend, on the stand-in. The expected values are the same for the old one and for nccl2."""

import pytest

import commtrace
import stand_in
from diagnoses import forked
from support import has_gpu, run
from traces import assert_sound, calls

pytestmark = pytest.mark.skipif(has_gpu(), reason="the stand-in takes the place of a driver")


@pytest.fixture
def record(stand_in_server, tmp_path):
    def record(job, *args, **env):
        run(forked(job, *args, ranks=2), stand_in_server | stand_in.for_torch() | {"COMMTRACE_DIR": tmp_path} | env)
        return commtrace.load(tmp_path)

    return record


def counts(rank, event):
    """The element count by which nccl_waits.py names the op of each such record."""
    names = {op.key: op.out_count if op.kind == "reduce_scatter" else op.in_count or op.out_count for op in rank.ops}
    return [names[tuple(record["key"])] for record in rank.events(event)]


@pytest.mark.parametrize("timing", ["on", "off"])
def test_each_async_op_has_one_wait_and_each_op_one_completion(record, hook, timing):
    trace = record("nccl_waits.py", COMMTRACE_HOOK=hook, COMMTRACE_TIMING=timing)
    assert_sound(trace, hook)
    for rank in trace.ranks:
        # Only nccl2 stops the host for a barrier in its wait, and not in its call.
        assert counts(rank, "wait") in ([2, 3, 4, 6, 7, 8, 10, 11], [2, 3, 4, 6, 7, 8, 10, 11, 0])
        assert [wait.blocks for wait in rank.waits] == [count in (11, 0) for count in counts(rank, "wait")]
        assert sorted(counts(rank, "done")) == list(range(12))
        assert (rank.events("event_record"), rank.events("stream_wait")) == ([], [])
        assert calls(rank).count("op op return") == 2, "a block's members are left only when it is launched"


@pytest.mark.parametrize(
    ("call", "done"), [("AllReduce:1", 0), ("AllReduce:2", 1), ("Send:1", 6), ("ReduceScatter:1", 9)]
)
@pytest.mark.parametrize("timing", ["on", "off"])
def test_an_op_that_hangs_is_not_done_and_those_before_it_are(record, call, done, timing):
    rank = record("nccl_waits.py", "stuck", STAND_IN_INCOMPLETE=call, COMMTRACE_TIMING=timing).ranks[0]
    assert sorted(counts(rank, "done")) == list(range(1, done + 1))


@pytest.mark.parametrize("setting", ["TORCH_NCCL_ENABLE_TIMING=1", "TORCH_NCCL_CUDA_EVENT_CACHE=0"])
def test_torchs_own_events_tell_the_same_however_it_keeps_them(record, setting):
    env = dict([setting.split("=")], STAND_IN_INCOMPLETE="AllReduce:2", COMMTRACE_TIMING="off")
    assert counts(record("nccl_waits.py", "stuck", **env).ranks[0], "done") == [1]


def test_a_call_that_comes_again_untimed_is_written_as_it_is_timed(stand_in_server, tmp_path):
    def ops(timing):
        env = {"COMMTRACE_DIR": tmp_path / timing, "COMMTRACE_TIMING": timing}
        run(forked("repeated.py", ranks=2), stand_in_server | stand_in.for_torch() | env)
        rank = commtrace.load(tmp_path / timing).ranks[0]
        base = rank.events("op")[0]["in_addr"]
        assert len(rank.events("done")) == len({op.key for op in rank.ops}) == 48
        moved = {"t_ns": 0, "out_addr": 0}
        return [op | moved | {"in_addr": op["in_addr"] - base} for op in rank.events("op")], calls(rank)

    assert ops("off") == ops("on")


def test_the_events_of_ddps_futures_are_not_taken_for_the_jobs(record, hook):
    trace = record("workloads.py", "ddp", "--backend=nccl", "--steps=3", "--width=16", COMMTRACE_HOOK=hook)
    assert_sound(trace, hook)
    for rank in trace.ranks:
        assert len(rank.ops) == len(rank.waits) == len(rank.events("done")) > 3
        assert (rank.events("stream"), rank.events("stream_wait")) == ([], [])


def test_torchs_callbacks_are_held_only_while_a_block_is_recorded(stand_in_server, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    result = run(forked("recorded_twice.py", *folders, ranks=1), stand_in_server | stand_in.for_torch())
    assert result.stdout.split() == ["True", "False"] * 2
    for folder in folders:
        (rank,) = commtrace.load(folder).ranks
        assert (len(rank.ops), len(rank.events("host_sync")), len(rank.events("done"))) == (1, 1, 1)

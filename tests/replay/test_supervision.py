"""How the nccl backend ends when the library misbehaves. The stand-in plays CUDA and NCCL, so no GPU is needed."""

import time

import pytest

from programs import Program, has_issued, records
from stand_in import GIVEN_UP, KILLS, NEVER_ENDS
from support import processes_using, started


def all_reduces(*counts):
    """Two ranks, and for each op their two counts."""
    program = Program(2)
    for pair in counts:
        for rank, count in enumerate(pair):
            program.op(rank, "all_reduce", count)
    return program


def test_every_op_of_a_long_run_is_reported_once(on_stand_in, tmp_path):
    # A stream's ring of events wraps round several times, and the last three ops fill no stretch of eight.
    saved, ops = tmp_path / "run.msgpack", 8 * 40 + 4
    result, _ = on_stand_in(all_reduces(*[(8, 8)] * ops), "--repeat", 20, "-o", saved, status=0)
    assert (result["status"], result["ops_replayed"]) == ("completed", 2 * 20 * ops)
    done = [record["key"][0] for record in records(saved, "done") if record["rank"] == 1]
    assert done == list(range(1, 20 * ops + 1))


def test_a_hang_that_the_trace_does_not_explain_is_seen(on_stand_in):
    result, _ = on_stand_in(all_reduces((8, 8), (NEVER_ENDS, NEVER_ENDS)), "--hang-timeout", 2, status=3)
    assert (result["status"], result["findings"][0]["kind"]) == ("hung", "unexplained_hang")


@pytest.mark.parametrize("later_ops", [0, 3])
def test_a_disputed_op_that_nccl_gives_up_on_hangs(on_stand_in, later_ops):
    program = all_reduces((8, 8), (NEVER_ENDS, GIVEN_UP), *[(8, 8)] * later_ops)
    result, stderr = on_stand_in(program, "--hang-timeout", 2, status=3)
    assert (result["status"], result["error"], result["findings"][0]["kind"]) == ("hung", None, "size_mismatch")
    (warning,) = [line for line in stderr.splitlines() if "message truncated" in line]
    assert warning.startswith("warning: rank 1: ")


@pytest.mark.parametrize("dispute_elsewhere", [False, True])
def test_an_error_where_the_ranks_agree_is_a_failure(on_stand_in, dispute_elsewhere):
    program = all_reduces((8, 8))
    other = program.group(program.ranks)
    for rank in program.ranks:
        program.op(rank, "all_reduce", 8 + rank * dispute_elsewhere, group=other)
    program.everywhere("all_reduce", GIVEN_UP)
    result, _ = on_stand_in(program, "--hang-timeout", 20, status=1)
    assert result["status"] == "failed"
    assert "NCCL: invalid usage: message truncated" in result["error"]


def test_a_rank_that_is_killed_is_named(on_stand_in):
    result, _ = on_stand_in(all_reduces((8, 8), (NEVER_ENDS, KILLS)), status=1)
    assert result["error"].startswith("rank 1: its process ended")


def test_a_slow_creation_to_which_all_have_come_is_no_hang(on_stand_in):
    result, _ = on_stand_in(all_reduces((8, 8)), "--hang-timeout", 2, status=0, STAND_IN_CREATION_S=4)
    assert result["status"] == "completed"


def test_a_creation_that_lacks_a_rank_gets_no_more_time(on_stand_in):
    program = Program(2)
    program.op(0, "all_reduce", 8)
    program.add("end", rank=1, state="finished")
    result, _ = on_stand_in(program, "--hang-timeout", 2, status=3, STAND_IN_CREATION_S=60)
    assert result["status"] == "hung"


@pytest.mark.parametrize(("share", "processes"), [("processes", 3), ("threads", 2)])
def test_stuck_ranks_do_not_outlive_a_killed_replay(stand_in, scratch, tmp_path, share, processes):
    trace = all_reduces((NEVER_ENDS, NEVER_ENDS)).save(tmp_path)
    with started(["replay", trace, "--share-gpu", share], stand_in | {"TMPDIR": scratch}) as running:
        running.until(lambda: has_issued("all_reduce", scratch))
        assert len(processes_using(scratch)) == processes
        running.process.kill()
        deadline = time.monotonic() + 60
        while processes_using(scratch) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert processes_using(scratch) == []

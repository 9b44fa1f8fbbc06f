"""A replay that cannot finish says who is stuck where, exits with 3, and leaves nothing behind."""

import signal

import pytest

from programs import BACKENDS, Program, has_issued, replay, show
from support import processes_using, run, started

TIMEOUT = ("--hang-timeout", 5)


def skipped_op():
    program = Program(3)
    program.everywhere("all_reduce", 8)
    for rank in (0, 2):
        program.op(rank, "all_reduce", 1 << 20, site="train.py:41")
    return program


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hang_is_named_and_cleaned_up(tmp_path, scratch, backend):
    saved = tmp_path / "run.msgpack"
    command = ["replay", skipped_op().save(tmp_path), "--backend", backend, *TIMEOUT, "-o", saved]
    result = run(command, {"TMPDIR": scratch}, status=3)
    assert "ranks 0, 2 are stuck in all_reduce (2, false, 0) at train.py:41" in result.stdout
    assert [rank["end"]["state"] for rank in show(saved)["ranks"]] == ["stalled", "finished", "stalled"]
    assert processes_using(scratch) == []
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("init", "status"), [("lazy", "hung"), ("eager", "completed")])
def test_a_batch_of_some_ranks_cannot_create_the_communicator(tmp_path, backend, init, status):
    program = Program(3)
    for rank in (0, 1):
        key = program.op(rank, "send", 8, peer=1 - rank)
        program.wait(rank, program.op(rank, "recv", 8, peer=1 - rank, key=key))
    assert replay(program.save(tmp_path), backend, "--init", init, *TIMEOUT, status=None)["status"] == status


@pytest.mark.parametrize(
    ("init", "stalls", "status"), [("lazy", False, "hung"), ("eager", False, "completed"), ("eager", True, "hung")]
)
def test_a_hung_trace_shows_whether_eager_init_would_mend_it(tmp_path, init, stalls, status):
    # Ranks 0 and 1 never came back from their batch, so their traces lack the barrier in which rank 2 waits.
    program = Program(4 if stalls else 3)
    program.everywhere("all_reduce", 8)
    group = program.group(program.ranks)
    for rank in (0, 1):
        program.op(
            rank, "recv", 8, peer=1 - rank, group=group, key=program.op(rank, "send", 8, peer=1 - rank, group=group)
        )
    program.op(2, "barrier")
    for rank in program.ranks:
        program.add("end", rank=rank, state="stalled")
    assert replay(program.save(tmp_path), "cpu", "--init", init, status=None)["status"] == status


@pytest.mark.parametrize(("options", "status"), [((), "completed"), (("--serialize-groups",), "hung")])
def test_serializing_groups_waits_for_one_before_the_next(tmp_path, options, status):
    program = Program(2)
    other = program.group([0, 1])
    for rank, groups in enumerate([(0, other, 0, other), (0, other, other, 0)]):
        for group in groups:
            program.op(rank, "all_reduce", 8, group=group, is_async=True)
    assert replay(program.save(tmp_path), "cpu", *options, status=None)["status"] == status


def other_reduce_op():
    program = Program(2)
    program.everywhere("all_reduce", 8)
    for rank, reduce_op in enumerate(["sum", "max"]):
        program.op(rank, "all_reduce", 5000, reduce_op=reduce_op)
    return program


def test_ranks_that_disagree_never_complete_on_cpu(tmp_path):
    result = replay(other_reduce_op().save(tmp_path), "cpu", status=3)
    assert (result["status"], result["ops_replayed"]) == ("hung", 2)


@pytest.mark.gpu
def test_verify_catches_what_nccl_lets_through(tmp_path):
    result = replay(other_reduce_op().save(tmp_path), "nccl", "--verify", status=3)
    assert (result["status"], result["verified"]) == ("wrong_data", False)
    assert "all_reduce (2, false, 0)" in result["error"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_ctrl_c_saves_the_run_so_far(tmp_path, scratch, backend):
    program, saved = Program(2), tmp_path / "run.msgpack"
    program.everywhere("all_reduce", 1 << 22)
    command = ["replay", program.save(tmp_path), "--backend", backend, "--repeat", 10**9, "-o", saved]
    with started(command, {"TMPDIR": scratch}) as running:
        running.until(lambda: has_issued("all_reduce", scratch))
        running.process.send_signal(signal.SIGINT)
        assert running.process.wait(60) == 130
    assert any(rank["ops"] for rank in show(saved)["ranks"])
    assert "interrupted" in run(["commtrace", "check", saved]).stdout
    assert processes_using(scratch) == []
    assert list(scratch.iterdir()) == []

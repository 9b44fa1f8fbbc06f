"""A wait finds its op by the whole key. Any less of the key picks another op, and the replay then deadlocks."""

import pytest

from programs import BACKENDS, Program, replay


def four_in_flight():
    """Rank 0 has a collective and a send in flight on each of two groups, all four with the same seq.

    Rank 1 takes part in them one by one, and between them meets rank 0 at a barrier. So rank 0 gets to each barrier
    only if its wait is for the very op that rank 1 has just joined.
    """
    program = Program(2)
    groups, barriers = [0, program.group([0, 1])], program.group([0, 1])
    ops = [(kind, group) for group in groups for kind in ("all_reduce", "message")]

    def issue(rank, kind, group):
        if kind == "message":
            return program.op(rank, ("send", "recv")[rank], 1 << 23, peer=1 - rank, group=group)
        return program.op(rank, kind, 1000, group=group, is_async=True)

    for rank in program.ranks:  # first uses block the host, so they are got out of the way
        for op in ops:
            program.wait(rank, issue(rank, *op), blocks=True)
    in_flight = [issue(0, *op) for op in ops]
    assert [key[0] for key in in_flight] == [2] * 4
    for op, key in zip(ops, in_flight, strict=True):
        program.wait(0, key, blocks=True)
        program.wait(1, issue(1, *op), blocks=True)
        program.everywhere("barrier", group=barriers)
    return program


def match_by(program, part_of):
    """Point each wait at the op that a replayer would pick if it compared only a part of the key."""
    latest = {}
    for line in program.lines:
        if line["event"] == "op":
            latest[line["rank"], part_of(*line["key"])] = line["key"]
        elif line["event"] == "wait":
            line["key"] = latest[line["rank"], part_of(*line["key"])]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_whole_key_finds_each_op(tmp_path, backend):
    program = four_in_flight()
    result = replay(program.save(tmp_path), backend, "--verify")
    assert (result["status"], result["waits_matched"]) == ("completed", program.count("wait"))


@pytest.mark.parametrize(
    ("part_of", "status"),
    [
        pytest.param(lambda seq, is_p2p, pg_id: (seq, is_p2p, pg_id), "completed", id="whole"),
        pytest.param(lambda seq, is_p2p, pg_id: seq, "hung", id="seq alone"),
        pytest.param(lambda seq, is_p2p, pg_id: (seq, is_p2p), "hung", id="without pg_id"),
        pytest.param(lambda seq, is_p2p, pg_id: (seq, pg_id), "hung", id="without is_p2p"),
    ],
)
def test_a_part_of_the_key_is_not_enough(tmp_path, part_of, status):
    program = four_in_flight()
    match_by(program, part_of)
    assert replay(program.save(tmp_path), "cpu", status=None)["status"] == status

"""A custom op is replayed as the ordinary kind that it is like."""

import pytest

from op_kinds import add_every_kind
from programs import BACKENDS, Program, records, replay
from support import run

SENT = [[1, 0, 5], [2, 3, 0], [0, 7, 4]]


def add_dispatch(program, ranks=None, name="dispatch", **fields):
    """An all-to-all that says only what each rank sends."""
    for rank in ranks or program.ranks:
        sizes = {"in_splits": SENT[rank], "out_count": None}
        program.op(rank, "custom", sum(SENT[rank]), name=name, like="all_to_all", **fields)
        program.lines[-1].update(sizes)


@pytest.mark.parametrize("backend", [*BACKENDS, "torch"])
def test_every_kind_can_be_stood_in_for(tmp_path, backend):
    program = Program(3)
    add_every_kind(program, program.ranks, 0, 11)
    add_dispatch(program)
    kinds = {line["kind"] for line in program.lines if line["event"] == "op"} - {"custom"}
    for line in program.lines:
        if line.get("kind") in kinds:
            line.update(kind="custom", like=line["kind"], name=f"my_{line['kind']}")
    result = replay(program.save(tmp_path), backend, "--verify")
    assert (result["verified"], result["ops_replayed"], result["ops_skipped"]) == (True, program.count("op"), 0)
    expected = {f"my_{kind}": kind for kind in kinds} | {"dispatch": "all_to_all"}
    assert {op["name"]: op["like"] for op in result["custom_ops"]} == expected


def test_what_a_rank_receives_follows_from_what_the_others_send(tmp_path):
    program = Program(3)
    add_dispatch(program)
    text = run(["replay", program.save(tmp_path), "--backend", "cpu", "--verify", "-o", tmp_path / "run"]).stdout
    assert "custom op dispatch ran as all_to_all" in text
    ops = records(tmp_path / "run", "op")
    assert [(op["kind"], op["name"], op["like"]) for op in ops] == [("custom", "dispatch", "all_to_all")] * 3
    assert [op["out_splits"] for op in ops] == [[1, 2, 0], [0, 3, 7], [5, 0, 4]]


def test_an_op_whose_partner_does_not_say_what_it_sends_is_skipped(tmp_path):
    program = Program(3)
    add_dispatch(program)
    program.lines[-1].update(in_count=None, in_splits=[])
    program.everywhere("all_reduce", 4)
    result = run(["replay", program.save(tmp_path), "--backend", "cpu"], status=1)
    assert "does not follow from what its partners send" in result.stderr
    assert "3 ops replayed, 3 skipped" in result.stdout


@pytest.mark.parametrize("other", [None, "combine"])
def test_a_rank_that_is_absent_or_in_another_op_hangs_the_replay(tmp_path, other):
    program = Program(3)
    add_dispatch(program, [0, 1])
    if other:
        add_dispatch(program, [2], other)
    result = replay(program.save(tmp_path), "cpu", "--hang-timeout", 1, status=3)
    assert (result["status"], result["findings"][0]["culprits"]) == ("hung", [2])

"""Custom ops are checked across ranks like any other."""

import pytest

from diagnoses import check, verdicts
from programs import BACKENDS, Program, replay

DISPATCH = {"name": "dispatch", "like": "all_to_all", "in_splits": [2, 2, 2]}
REDUCE = {"name": "fused", "like": "all_reduce"}


def saved(tmp_path, usual, odd):
    """A trace in which rank 1's second op is `odd`."""
    program = Program(3)
    program.everywhere("all_reduce", 4)
    for rank in program.ranks:
        program.op(rank, **{"kind": "custom", "count": 6, **(odd if rank == 1 else usual)})
    return program.save(tmp_path)


@pytest.mark.parametrize(
    ("usual", "change", "kind"),
    [
        (DISPATCH, {"name": "combine"}, "op_mismatch"),
        (DISPATCH, {"kind": "all_to_all", "name": None, "like": None}, "op_mismatch"),
        (DISPATCH, {"like": "all_reduce", "in_splits": []}, "op_mismatch"),
        ({"name": "opaque"}, {"name": "other"}, "op_mismatch"),
        (DISPATCH, {"dtype": "float16"}, "dtype_mismatch"),
        (DISPATCH, {"out_splits": [1, 2, 3]}, "size_mismatch"),
        (REDUCE, {"count": 7}, "size_mismatch"),
        (REDUCE, {"reduce_op": "max"}, "reduce_op_mismatch"),
        ({"name": "spread", "like": "broadcast", "root": 0}, {"root": 1}, "root_mismatch"),
    ],
)
def test_a_rank_that_differs_is_named(tmp_path, usual, change, kind):
    assert verdicts(saved(tmp_path, usual, usual)) == []
    assert verdicts(saved(tmp_path, usual, usual | change)) == [(kind, "error", [1])]


def test_ops_of_one_name_are_told_apart_by_what_they_are_like(tmp_path):
    (finding,) = check(saved(tmp_path, REDUCE, REDUCE | {"like": "all_to_all"}))["findings"]
    assert "the one is a custom op like all_to_all, and the other a custom op like all_reduce" in finding["details"]


def test_an_op_without_sizes_agrees_with_its_namesakes(tmp_path):
    diagnosis = check(saved(tmp_path, REDUCE, {"name": "fused"}))
    assert diagnosis["findings"] == []
    assert any(note.startswith("rank 1: 1 op(s) could not be checked in full") for note in diagnosis["notes"])


def test_a_skipped_op_is_found_among_others_of_its_size(tmp_path):
    program = Program(3)
    for step in range(4):
        for name in ("dispatch", "combine"):
            for rank in program.ranks:
                if (rank, step, name) != (2, 1, "combine"):
                    program.op(rank, "custom", 6, name=name, like="all_to_all")
    (finding,) = check(program.save(tmp_path))["findings"]
    assert (finding["kind"], finding["culprits"], finding["key"]) == ("missing_op", [2], [4, False, 0])
    assert "Rank 2 skipped combine(6 float32)" in finding["message"]


def test_an_op_that_is_never_waited_for_gets_a_warning(tmp_path):
    program = Program(2)
    keys = program.everywhere("custom", 4, is_async=True, **REDUCE)
    program.wait(0, keys[0])
    assert verdicts(program.save(tmp_path)) == [("never_waited", "warning", [1])]


@pytest.mark.parametrize("like", ["all_reduce", "all_gather", "all_to_all", "broadcast"])
def test_an_op_that_says_only_what_it_sends_can_be_rescaled(tmp_path, like):
    program = Program(2)
    for rank in program.ranks:
        program.op(rank, "custom", 8, name="own", like=like, **({"root": 1} if like == "broadcast" else {}))
        program.lines[-1]["out_count"] = None
    result = replay(program.save(tmp_path), "cpu", "--verify", "--ranks", 4, "--data-parallel", 0)
    assert result["verified"]
    assert result["custom_ops"] == [{"name": "own", "like": like, "ops": 4, "function": None}]


def test_a_late_rank_that_alone_never_completes_an_op_on_a_device_is_blamed(tmp_path):
    program = Program(3, backend="nccl", init="eager")
    for rank in program.ranks:
        t_ns = 5000 if rank == 2 else 1000
        key = program.op(rank, "custom", 4, t_ns=t_ns, site="layer.py:7", **REDUCE)
        program.add("return", rank=rank, t_ns=t_ns + 1)
        program.op(rank, "all_reduce", 4, t_ns=t_ns + 2, site="train.py:9")
        program.add("return", rank=rank, t_ns=t_ns + 3)
        if rank != 2:
            program.add("done", rank=rank, key=key)
        program.add("end", rank=rank, state="stalled", t_ns=10**11)
    (finding,) = check(program.save(tmp_path))["findings"]
    assert (finding["kind"], finding["culprits"], finding["site"]) == ("unexplained_hang", [2], "layer.py:7")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_device_op_beside_its_gloo_group_replays(tmp_path, backend):
    program = Program(2, backend="gloo", init="eager")
    twin = program.group(program.ranks, backend="custom", init="lazy")
    program.everywhere("barrier")
    program.everywhere("custom", 64, group=twin, **REDUCE)
    result = replay(program.save(tmp_path), backend, "--verify")
    assert (result["verified"], result["ops_replayed"], result["ops_skipped"]) == (True, 4, 0)

"""How communicators are split and connected, on written traces."""

import pytest

from diagnoses import check, verdicts
from programs import Program, records
from support import run


def world(size=4, **group):
    program = Program(size, **{"backend": "nccl", "init": "eager", "name": "0", "description": "default_pg"} | group)
    create(program, 0, program.ranks)
    return program


def create(program, group, ranks, returns=True):
    for rank in ranks:
        program.add("new_group", rank=rank, pg_id=group, site=f"train.py:{group + 1}")
        if returns:
            program.add("return", rank=rank)


def child(program, ranks, **fields):
    name = str(program.count("group"))
    return program.group(ranks, **{"backend": "nccl", "init": "eager", "parent": 0, "name": name} | fields)


def stall(program):
    for rank in program.ranks:
        program.add("end", rank=rank, state="stalled")


def batch(program, rank, *messages):
    key = None
    for member, (kind, peer) in enumerate(messages):
        key = program.op(rank, kind, 8, peer=peer, key=key, member=member, site="train.py:9")
    program.wait(rank, key)


def outcome(trace, *options, backend="cpu"):
    result = run(["replay", trace, "--backend", backend, "--hang-timeout", 3, *options], status=None)
    return {0: "completed", 3: "hung"}.get(result.returncode, result.stderr)


@pytest.mark.parametrize(("members", "callers"), [([0, 1, 2], [0, 1, 2]), ([0], [0]), ([0, 1], [0, 1, 2])])
def test_ranks_outside_a_group_must_join_its_split(tmp_path, members, callers):
    program = world()
    create(program, child(program, members), callers, returns=False)
    others = [rank for rank in program.ranks if rank not in callers]
    for rank in others:
        program.op(rank, "all_reduce", 8)
    stall(program)
    trace = program.save(tmp_path)
    assert verdicts(trace) == [("group_mismatch", "error", others)]
    assert check(trace)["findings"][0]["site"] == "train.py:2"
    assert outcome(trace) == "hung"


def test_a_rank_that_ends_without_joining_a_split_is_blamed(tmp_path):
    program = world()
    create(program, child(program, [0, 1]), [0, 1, 2], returns=False)
    for rank in program.ranks:
        program.add("end", rank=rank, state="stalled" if rank < 3 else "finished")
    assert verdicts(program.save(tmp_path)) == [("group_mismatch", "error", [3])]


def test_a_rank_that_stalls_before_a_split_is_stalled(tmp_path):
    program = world()
    create(program, child(program, [0, 1]), [0, 1, 2], returns=False)
    stall(program)
    assert verdicts(program.save(tmp_path)) == [("rank_stalled", "error", [3])]


def test_a_rank_that_alone_creates_a_group_of_all_is_blamed(tmp_path):
    program = world()
    create(program, child(program, program.ranks), [2], returns=False)
    for rank in (0, 1, 3):
        program.op(rank, "all_reduce", 8)
    stall(program)
    assert verdicts(program.save(tmp_path)) == [("group_mismatch", "error", [2])]


def test_ranks_may_ask_for_different_groups_in_one_split(tmp_path):
    program = world()
    for pair in ([0, 1], [2, 3]):
        group = child(program, pair)
        create(program, group, pair)
        for rank in pair:
            program.op(rank, "all_reduce", 8, group=group)
    trace = program.save(tmp_path)
    assert (verdicts(trace), outcome(trace)) == ([], "completed")


def test_a_split_that_returned_had_all_its_ranks_whatever_the_trace_lacks(tmp_path):
    program = world()
    create(program, child(program, [0, 1]), [0, 1])
    program.everywhere("all_reduce", 8)
    trace = program.save(tmp_path)
    assert (verdicts(trace), outcome(trace)) == ([], "completed")


def test_a_group_that_one_rank_had_before_its_recording_is_created_first_on_all(tmp_path):
    program = Program(2, backend="gloo")
    group = program.group([0, 1], backend="gloo", name="1")
    program.everywhere("all_reduce", 8)
    create(program, group, [0])
    program.everywhere("all_reduce", 8, group=group)
    trace = program.save(tmp_path)
    assert (verdicts(trace), outcome(trace)) == ([], "completed")


def test_eager_init_makes_a_split_of_each_new_group(tmp_path):
    program = world(init="lazy")
    create(program, child(program, [0, 1], init="lazy", parent=None), [0, 1])
    program.everywhere("all_reduce", 8)
    trace = program.save(tmp_path)
    assert outcome(trace) == "completed"
    assert outcome(trace, "--init", "eager", "-o", tmp_path / "eager.msgpack") == "hung"
    assert [group.get("parent") for group in records(tmp_path / "eager.msgpack", "group")] == [None, 0]
    assert verdicts(tmp_path / "eager.msgpack") == [("group_mismatch", "error", [2, 3])]


@pytest.mark.parametrize(
    ("torch", "alone", "early_batch"),
    [("2.14.1+cu130", [], [("lazy_init", "warning", [0, 1])]), ("2.15.0", [("group_mismatch", "warning", [2, 3])], [])],
)
def test_a_trial_on_gloo_is_run_as_its_torch_would_run_it_on_nccl(tmp_path, torch, alone, early_batch):
    def trial():
        program = world(backend="gloo")
        for rank in program.ranks:
            program.add("process", rank=rank, versions={"torch": torch})
        return program

    program = trial()
    create(program, child(program, [0, 1], backend="gloo", parent=None), [0, 1])
    program.everywhere("all_reduce", 8)
    assert verdicts(program.save(tmp_path)) == alone

    program = trial()
    group = child(program, program.ranks, backend="gloo", parent=None)
    create(program, group, program.ranks)
    for rank, kind in enumerate(("send", "recv")):
        program.wait(rank, program.op(rank, kind, 8, peer=1 - rank, member=0, group=group))
    program.everywhere("all_reduce", 8)
    assert verdicts(program.save(tmp_path)) == early_batch


@pytest.mark.parametrize(
    ("init", "pairs", "expected"),
    [("lazy", None, "hung"), ("eager", None, "completed"), ("lazy", False, "completed"), ("eager", True, "hung")],
)
def test_a_lone_message_meets_a_batched_one_unless_the_group_has_pairs(tmp_path, init, pairs, expected):
    program = world(2, init=init, pairs=pairs)
    program.everywhere("all_reduce", 8)
    program.wait(0, program.op(0, "send", 8, peer=1))
    batch(program, 1, ("recv", 0))
    assert outcome(program.save(tmp_path)) == expected


@pytest.mark.parametrize(("pairs", "expected"), [(None, "completed"), (False, "hung")])
def test_without_pairs_a_lazy_groups_first_message_needs_every_member(tmp_path, pairs, expected):
    program = world(3, init="lazy", pairs=pairs)
    program.wait(0, program.op(0, "send", 8, peer=1))
    program.wait(1, program.op(1, "recv", 8, peer=0))
    assert outcome(program.save(tmp_path)) == expected


def skip_connection(program):
    batch(program, 0, ("send", 1), ("send", 2))
    batch(program, 1, ("recv", 0))
    batch(program, 1, ("send", 2))
    batch(program, 2, ("recv", 0), ("recv", 1))
    return program


def test_a_batchs_new_peers_are_connected_in_turn(tmp_path):
    trace = skip_connection(world(3)).save(tmp_path)
    assert verdicts(trace) == [("p2p_cycle", "error", [0, 1, 2])]
    assert "one after another" in check(trace)["findings"][0]["message"]
    assert outcome(trace) == "hung"


def test_through_torch_too(tmp_path):
    assert outcome(skip_connection(world(3)).save(tmp_path), "--init", "eager", backend="torch") == "hung"


@pytest.mark.parametrize(("order", "expected"), [([0, 1, 2, 3], "completed"), ([0, 2, 1, 3], "hung")])
def test_the_turns_go_by_distance_in_the_group(tmp_path, order, expected):
    """Rank 2 needs what rank 1 passes on, so rank 0 must let rank 1 go before it waits for rank 2 to confirm."""
    program = Program(4, backend="nccl", init="eager")
    program.lines[0]["ranks"] = order
    batch(program, 0, ("send", 2), ("send", 1))
    for rank, source, target in ((1, 0, 3), (3, 1, 2)):
        batch(program, rank, ("recv", source))
        batch(program, rank, ("send", target))
    batch(program, 2, ("recv", 3), ("recv", 0))
    assert outcome(program.save(tmp_path)) == expected


@pytest.mark.parametrize(("kind", "expected"), [("all_to_all", "completed"), ("all_reduce", "hung")])
def test_an_all_to_all_connects_the_ranks_for_messages(tmp_path, kind, expected):
    program = world(3)
    program.everywhere(kind, 6)
    assert outcome(skip_connection(program).save(tmp_path)) == expected


@pytest.mark.parametrize(
    ("process", "kind", "expected"),
    [
        ({}, "all_reduce", "hung"),
        ({"settings": {"NCCL_CUMEM_ENABLE": "1"}, "versions": {"nccl": "2.22.3"}}, "all_reduce", "hung"),
        ({"settings": {"NCCL_CUMEM_ENABLE": "0"}}, "all_reduce", "completed"),
        ({"settings": {"NCCL_RUNTIME_CONNECT": "0"}}, "all_reduce", "completed"),
        ({"versions": {"nccl": "2.21.5"}}, "all_reduce", "completed"),
        ({"settings": {"NCCL_CUMEM_ENABLE": "0"}}, "all_to_all", "hung"),
    ],
)
def test_a_first_collective_stops_the_host_only_if_nccl_connects_in_it(tmp_path, process, kind, expected):
    program = Program(2, backend="nccl", init="eager")
    program.group([0, 1], backend="nccl", init="eager")
    for rank in program.ranks:
        program.add("process", rank=rank, **process)
        keys = [program.op(rank, kind, 8, group=group, is_async=True) for group in (rank, 1 - rank)]
        for key in keys:
            program.wait(rank, key)
    assert outcome(program.save(tmp_path)) == expected

"""The `cpu` backend keeps the records of more than 64 ranks in memory, and gives the same results as from shards."""

import json

import pytest

from programs import Program, records, replay
from support import run

FEW, MANY = 64, 65


def ring(world):
    program = Program(world)
    for _ in range(2):
        program.everywhere("all_reduce", 8)
        program.everywhere("broadcast", 8, root=1)
        program.everywhere("barrier")
        for rank in program.ranks:
            key = program.op(rank, "send", 4, peer=(rank + 1) % world, member=0)
            program.op(rank, "recv", 4, peer=(rank - 1) % world, member=1, key=key)
            program.wait(rank, key)
            program.add("step", rank=rank)
    return program


def of_rank_1(trace):
    """Its records without their times. Completions come in between as the threads happen to run, so they go last."""
    timeless = [
        {name: value for name, value in record.items() if not name.endswith("_ns") and name != "pid"}
        for record in records(trace)
        if record.get("rank") == 1
    ]
    return sorted(timeless, key=lambda record: record["event"] == "done")


@pytest.mark.parametrize("options", [["--verify", "--repeat", 2], ["--soak", 3, "--jitter", 0]])
def test_a_rank_has_the_same_records_as_from_a_shard(tmp_path, options):
    for world in FEW, MANY:
        assert replay(ring(world).save(tmp_path), "cpu", *options, "-o", tmp_path / str(world))["verified"]
    expected = of_rank_1(tmp_path / str(FEW))
    assert {"op", "wait", "done", "step", "communicator", "end"} <= {record["event"] for record in expected}
    assert of_rank_1(tmp_path / str(MANY)) == expected


def test_a_hang_is_diagnosed_as_from_shards(tmp_path):
    found = []
    for world in FEW, MANY:
        program = ring(world)
        for rank in program.ranks:
            program.op(rank, "all_reduce", 9 if rank == 3 else 8)
        result = replay(program.save(tmp_path), "cpu", status=3)
        assert [len(stuck["ranks"]) for stuck in result["stuck"]] == [world]
        found.append([(finding["kind"], finding["culprits"]) for finding in result["findings"]])
    assert found[0] == found[1]
    assert found[0][0][1] == [3]


def test_a_soak_names_its_faulty_round_and_saves_its_splits(tmp_path):
    program, saved = Program(MANY), tmp_path / "round.msgpack"
    for _ in range(6):
        program.everywhere("all_to_all", 4 * MANY)
    program.everywhere("all_reduce", 8)
    options = ["--soak", 9, "--seed", 1, "--vary-splits", "--test-fault", "flip:3:5:6:2", "-o", saved]
    fault = replay(program.save(tmp_path), "cpu", *options, status=3)["soak"]["fault"]
    assert (fault["round"], fault["ranks"]) == (3, [5])
    ops = [op for op in records(saved, "op") if op["rank"] == 0]
    assert len(ops) == 7
    assert len({tuple(op["in_splits"]) for op in ops[:6]}) > 2


def test_thousands_of_ranks_need_no_file_each(tmp_path):
    command = ["prlimit", "--nofile=256", "replay", ring(2000).save(tmp_path), "--backend", "cpu", "--verify", "--json"]
    result = json.loads(run(command).stdout)
    assert (result["verified"], result["ops_replayed"]) == (True, 2000 * 10)

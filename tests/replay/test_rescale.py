"""Written traces at another size. Where it can be, the result is compared with the same job written at that size."""

import itertools
import json
import math

import pytest

from meshes import calls, mesh_job, rescaled
from programs import Program, records, replay
from support import run


def refusal(trace, *options):
    return run(["replay", trace, "--backend", "cpu", *options], status=1).stderr


def only(program, ranks):
    """What the program's trace is if only these ranks have left one."""
    program.lines = [line for line in program.lines if "rank" not in line or line["rank"] in ranks]
    program.add("run", world_size=len(program.ranks))
    for rank in set(program.ranks) - set(ranks):
        program.add("end", rank=rank, state="unknown")
    return program


def ring(size):
    program = Program(size)
    for rank in program.ranks:
        key = program.op(rank, "send", 64, peer=(rank + 1) % size, member=0)
        program.op(rank, "recv", 64, peer=(rank - 1) % size, key=key, member=1)
        program.wait(rank, key)
    return program


def experts(size):
    program = Program(size)
    for rank in program.ranks:
        sent, received = [(rank + 1) * to * 48 for to in program.ranks], [(at + 1) * rank * 48 for at in program.ranks]
        program.op(rank, "all_to_all", size, dtype="int64")
        program.op(rank, "all_to_all", sum(sent), sum(received), in_splits=sent, out_splits=received)
    return program


def assert_becomes(folder, before, after, *options):
    assumed, saved = rescaled(before.save(folder), "--ranks", len(after.ranks), *options)
    assert calls(saved) == calls(after.save(folder, "expected.jsonl"))
    return assumed


@pytest.mark.parametrize("names", [True, False])
@pytest.mark.parametrize("order", list(itertools.permutations(["dp", "tp", "pp"])), ids="-".join)
def test_the_data_parallel_axis_changes_wherever_it_lies(tmp_path, order, names):
    def job(dp):
        return mesh_job(names, **{axis: {"dp": dp, "tp": 2, "pp": 3}[axis] for axis in order})

    for before, after in ((2, 5), (4, 3)):
        assert "is data-parallel, since" in assert_becomes(tmp_path, job(before), job(after))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"dp": 1}, {"dp": 8}),
        ({"dp": 4}, {"dp": 1}),
        ({"dp": 1, "tp": 2}, {"dp": 3, "tp": 2}),
        ({"replicate": 2, "ep": 3}, {"replicate": 4, "ep": 3}),
        ({"replicate": 2, "shard": 4}, {"replicate": 3, "shard": 4}),
        ({"shard": 2, "replicate": 2}, {"shard": 2, "replicate": 4}),
        ({"replicate": 2, "shard": 4, "tp": 2}, {"replicate": 1, "shard": 3, "tp": 2}),
    ],
    ids=str,
)
def test_other_meshes(tmp_path, before, after):
    assert_becomes(tmp_path, mesh_job(**before), mesh_job(**after))


def test_a_flag_settles_which_axis_grows(tmp_path):
    before, after = mesh_job(replicate=2, shard=2), mesh_job(replicate=2, shard=4)
    assert "--data-parallel 3" in rescaled(before.save(tmp_path), "--ranks", 8)[0]
    for group in ("3", "mesh_shard", " Shard"):
        assert_becomes(tmp_path, before, after, "--data-parallel", group)


def test_a_flag_keeps_a_group_that_only_happens_to_hold_the_world(tmp_path):
    def job(size):
        program = Program(size)
        pairs = [program.group([first, first + 1]) for first in range(0, size, 2)]
        for rank in program.ranks:
            program.op(rank, "reduce_scatter", 64, 32, group=pairs[rank // 2])
            program.op(rank, "all_gather", 40, 40 * size)
        return program

    assert "--keep-shape 1" in rescaled(job(2).save(tmp_path), "--ranks", 6)[0]
    assert_becomes(tmp_path, job(2), job(6), "--keep-shape", 1)
    assert "--data-parallel 1" in assert_becomes(tmp_path, job(4), job(6))


def test_the_calling_code_counts_for_more_than_a_description(tmp_path):
    program = Program(2, description="mesh_dp")
    program.everywhere("all_reduce", 64, site="/lib/megatron/core/tensor_parallel/mappings.py:30")
    assumed, saved = rescaled(program.save(tmp_path), "--ranks", 4)
    assert "side by side" in assumed
    assert [rank[0]["key"][2] for rank in calls(saved)] == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_a_flag_settles_what_an_op_keeps(tmp_path):
    def job(size, total):
        program = Program(size)
        program.everywhere("all_gather", total // size, total)
        return program

    assert "--keep-size total" in assert_becomes(tmp_path, job(2, 100), job(4, 200))
    assert_becomes(tmp_path, job(2, 100), job(4, 100), "--keep-size", "total")
    assert "padded" in assert_becomes(tmp_path, job(2, 100), job(3, 102), "--keep-size", "total")


@pytest.mark.parametrize(("before", "after"), [(2, 5), (4, 8), (6, 2)])
def test_a_ring_stays_one_ring(tmp_path, before, after):
    assert "ring" in assert_becomes(tmp_path, ring(before), ring(after))


@pytest.mark.parametrize("size", [1, 3, 6, 8])
def test_each_rank_sends_its_experts_as_much_as_before(tmp_path, size):
    _, saved = rescaled(experts(4).save(tmp_path), "--ranks", size)
    counts = [[op["in_count"] for op in rank] for rank in calls(saved)]
    assert counts == [[size, (rank % 4 + 1) * 6 * 48] for rank in range(size)]


def test_graphs_and_gaps_are_kept(tmp_path):
    program = Program(2)
    for rank in program.ranks:
        program.add("graph_capture", rank=rank, graph=0, t_ns=0)
        program.op(rank, "reduce_scatter", 64, 32, graph=0, t_ns=0)
        for launch in range(1, 4):
            program.add("graph_launch", rank=rank, graph=0, t_ns=launch * 30_000_000)
            program.add("return", rank=rank, t_ns=launch * 30_000_000)
    saved = tmp_path / "run.msgpack"
    assert replay(program.save(tmp_path), "cpu", "--ranks", 4, "--verify", "-o", saved)["ops_replayed"] == 12
    ops = [op for op in records(saved, "op") if op["rank"] == 3]
    assert [op["out_count"] for op in ops] == [16] * 3
    assert ops[2]["t_ns"] - ops[1]["t_ns"] > 25_000_000
    assert records(saved, "run")[0]["labels"] == {"rescaled_from_ranks": "2"}


@pytest.mark.parametrize("size", [2, 6])
def test_an_interrupted_job_is_rescaled_and_cut_back(tmp_path, size):
    program = Program(3)
    for rank in program.ranks:
        for _ in range(3 + (rank == 1)):
            program.op(rank, "reduce_scatter", 60, 20)
        program.add("end", rank=rank, state="running")
    assert [op["out_count"] for rank in calls(rescaled(program.save(tmp_path), "--ranks", size)[1]) for op in rank] == [
        60 // size
    ] * 3 * size


def test_large_uneven_parts_arrive_whole(tmp_path):
    program, shares = Program(3), [70_001, 0, 200_003]
    for rank, share in enumerate(shares):
        program.op(rank, "all_gather", share, sum(shares), out_splits=shares)
        program.op(rank, "reduce_scatter", sum(shares), share, in_splits=shares, dtype="float16")
        program.op(rank, "gather", share, sum(shares) * (rank == 2), root=2, out_splits=shares * (rank == 2))
    for size in (2, 5):
        _, saved = rescaled(program.save(tmp_path), "--ranks", size, "--keep-size", "share")
        assert calls(saved)[2 % size][2]["out_splits"] == (shares * 2)[:size]


def test_a_size_that_breaks_a_replica_is_refused(tmp_path):
    message = refusal(mesh_job(dp=2, tp=4).save(tmp_path), "--ranks", 10)
    assert all(words in message for words in ("mesh_tp", "multiple of 4", "8 or 12"))


def test_ranks_that_are_no_mesh_are_refused(tmp_path):
    program = Program(4)
    group = program.group([0, 1, 2], description="dp")
    for rank in range(3):
        program.op(rank, "all_reduce", 8, group=group)
    assert "no regular mesh" in refusal(program.save(tmp_path), "--ranks", 8)
    _, saved = rescaled(program.save(tmp_path), "--ranks", 8, "--data-parallel", "none")
    assert [op["key"][2] for rank in calls(saved) for op in rank] == [[0, 1, 2]] * 3 + [[4, 5, 6]] * 3


def test_a_hang_keeps_its_ranks_and_survives_smaller_sizes(tmp_path):
    program = Program(3)
    for rank in program.ranks:
        program.op(rank, "all_reduce", 100_000 + (rank == 2))
    assert "size_mismatch" in refusal(program.save(tmp_path), "--ranks", 2)
    (finding,) = replay(program.save(tmp_path), "cpu", "--scale-sizes", "1e-4", status=3)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("size_mismatch", [2])


@pytest.mark.parametrize(
    ("job", "present"),
    [
        (lambda: mesh_job(dp=4), [2]),
        (lambda: mesh_job(dp=2, tp=4), [0]),
        (lambda: mesh_job(tp=2, dp=3), [4]),
        (lambda: mesh_job(pp=3, dp=2, tp=2), [1, 6, 8]),
        (lambda: mesh_job(replicate=2, ep=3), [0, 1, 2]),
        (lambda: ring(5), [3]),
    ],
)
def test_missing_ranks_are_filled_in(tmp_path, job, present):
    assumed = assert_becomes(tmp_path, only(job(), present), job())
    assert "holds nothing of rank" in assumed
    checked = json.loads(run(["commtrace", "check", tmp_path / "trace.jsonl", "--json"], status=1).stdout)
    assert checked["unknown_ranks"] == sorted(set(job().ranks) - set(present))


def test_one_rank_that_knows_only_its_own_groups(tmp_path):
    program = mesh_job(dp=2, tp=2)
    own = {line["pg_id"] for line in program.lines if 0 in line.get("ranks", [])}
    program.lines = [line for line in program.lines if line.get("rank", 0) == 0 and line.get("pg_id", 0) in own]
    assert "adds 2 group" in assert_becomes(tmp_path, program, mesh_job(dp=4, tp=2))


def test_missing_ranks_have_the_splits_that_their_partners_saw(tmp_path):
    found = [rank[1]["in_splits"] for rank in calls(rescaled(only(experts(4), [1]).save(tmp_path))[1])]
    assert found[1] == [0, 96, 192, 288]
    assert [splits[1] for splits in found] == [48, 96, 144, 192]
    assert found[2] == [288, 144, 96, 192], "between missing ranks, they are those of rank 1, one place on"


def test_a_missing_stage_is_not_invented(tmp_path):
    message = refusal(only(mesh_job(pp=4), [0, 1, 3]).save(tmp_path))
    assert all(words in message for words in ("like rank 2", "pipeline"))


def test_a_missing_rank_that_may_have_caused_a_hang_stays_missing(tmp_path):
    program = Program(3)
    program.everywhere("all_reduce", 8)
    for rank in (0, 1):
        program.add("end", rank=rank, state="stalled")
    trace = only(program, [0, 1]).save(tmp_path)
    assert "--missing-ranks copy" in run(["replay", trace, "--backend", "cpu"], status=3).stderr
    assert "at fault" in refusal(trace, "--ranks", 6)
    copied = run(["replay", trace, "--backend", "cpu", "--missing-ranks", "copy"], status=None)
    assert "the cause may lie there" in copied.stderr


@pytest.mark.parametrize(("text", "factor"), [("0.1", 0.1), ("1/16", 1 / 16), (" 25% ", 0.25), ("1e-9", 0)])
def test_sizes_are_scaled(tmp_path, text, factor):
    trace = mesh_job(dp=3, pp=2, ep=2).save(tmp_path)
    assumed, saved = rescaled(trace, "--scale-sizes", text)
    assert "times its recorded size" in assumed
    for before, after in zip(*map(itertools.chain.from_iterable, (calls(trace), calls(saved))), strict=True):
        for name in ("in_count", "out_count"):
            old, new = before[name] or 0, after[name] or 0
            assert bool(new) == bool(old)
            assert math.floor(old * factor) <= new <= min(old, old * factor + 100)


def test_smaller_sizes_make_a_trace_fit(tmp_path):
    program = Program(2)
    program.everywhere("all_reduce", 1 << 41)
    assert "--scale-sizes" in refusal(program.save(tmp_path))
    _, saved = rescaled(program.save(tmp_path), "--scale-sizes", f"1/{1 << 30}")
    assert calls(saved)[0][0]["in_count"] == 2048

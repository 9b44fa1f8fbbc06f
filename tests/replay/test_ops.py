"""Every kind and form of op moves the right data, on each backend."""

import pytest

from op_kinds import add_every_kind, add_every_reduction
from programs import BACKENDS, Program, records, replay, show

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def assert_verified(program, folder, backend, *options, repeat=1):
    result = replay(program.save(folder), backend, "--verify", "--repeat", repeat, *options)
    assert (result["status"], result["verified"], result["ops_skipped"]) == ("completed", True, 0)
    assert result["ops_replayed"] == repeat * program.count("op")
    assert result["waits_matched"] == repeat * program.count("wait")
    return result


def test_every_kind_on_the_world_and_on_a_reordered_subgroup(tmp_path, backend):
    program = Program(4)
    members = [3, 0, 2]
    subgroup = program.group(members)
    add_every_kind(program, program.ranks, 0, 300_001, in_place=True)
    add_every_kind(program, members, subgroup, 7, dtype="complex64", is_async=True)
    add_every_kind(program, [1], program.group([1]), 5, dtype="int64")
    assert_verified(program, tmp_path, backend, repeat=2)


@pytest.mark.parametrize("world", [2, 3])
def test_every_dtype_and_reduce_op(tmp_path, backend, world):
    program = Program(world)
    add_every_reduction(program)
    assert_verified(program, tmp_path, backend)


def test_a_batch_is_launched_together(tmp_path, backend):
    # One at a time, each of these sends would wait for a receive that is queued behind the next rank's send.
    program = Program(3)
    for rank in program.ranks:
        key = program.op(rank, "send", 1 << 22, peer=(rank + 1) % 3)
        program.op(rank, "recv", 1 << 22, peer=(rank - 1) % 3, key=key)
        program.op(rank, "send", 9, peer=rank, key=key)
        program.op(rank, "recv", 9, peer=rank, key=key)
        program.wait(rank, key)
        key = program.op(rank, "all_reduce", 100, is_async=True)
        program.op(rank, "all_reduce", 7, dtype="int32", is_async=True, key=key)
        program.wait(rank, key)
    assert_verified(program, tmp_path, backend)


def test_streams_are_kept_apart(tmp_path, backend):
    # On one stream, the opposite orders would be a deadlock.
    program = Program(2)
    other = program.group([0, 1])
    for group in (0, other):
        program.everywhere("all_reduce", 8, group=group)
    for rank, groups in enumerate([(0, other), (other, 0)]):
        program.add("host_sync", rank=rank)
        for group in groups:
            program.op(rank, "all_reduce", 8, group=group, stream=1 + group)
    assert_verified(program, tmp_path, backend)


def test_gloo_messages_meet_by_tag_and_hold_up_nothing(tmp_path, backend):
    program = Program(3, backend="gloo")
    for rank in (0, 1):
        tags = (5, 6) if rank == 0 else (6, 5)
        keys = [program.op(rank, "send", 1 << tag << 15, peer=1 - rank, tag=tag) for tag in (5, 6)]
        keys += [program.op(rank, "recv", 1 << tag << 15, peer=1 - rank, tag=tag) for tag in tags]
        keys.append(program.op(rank, "send", 4, peer=2))
        for key in keys:
            program.wait(rank, key)
    for _ in range(2):
        program.wait(2, program.op(2, "recv", 4))  # from any source
    assert_verified(program, tmp_path, backend)


def test_threads_are_independent_lanes(tmp_path, backend):
    # As one lane, each rank would block on its first group before it got to the second.
    program = Program(2)
    other = program.group([0, 1])
    for rank, groups in enumerate([(0, other), (other, 0)]):
        for group in groups:
            program.wait(
                rank,
                program.op(rank, "all_reduce", 8, group=group, is_async=True, thread=group),
                blocks=True,
                thread=group,
            )
        program.op(rank, "all_reduce", 16, group=other)
    assert_verified(program, tmp_path, backend, repeat=3)


def test_a_graph_runs_at_each_launch_and_not_at_capture(tmp_path, backend):
    program = Program(2)
    for rank in program.ranks:
        program.add("graph_capture", rank=rank, graph=1, stream=3)
        program.wait(rank, program.op(rank, "all_reduce", 64, is_async=True, graph=1, stream=3), graph=1, stream=3)
        for _ in range(5):
            program.add("graph_launch", rank=rank, graph=1)
    result = replay(program.save(tmp_path), backend, "--verify")
    assert (result["status"], result["ops_replayed"], result["waits_matched"]) == ("completed", 10, 10)


@pytest.mark.parametrize("options", [(), ("--time-every-op",)])
def test_every_op_in_a_run_of_equal_ones_gets_a_time(tmp_path, backend, options):
    program, saved = Program(2), tmp_path / "run.msgpack"
    for _ in range(20):
        program.everywhere("all_reduce", 64)
    assert replay(program.save(tmp_path), backend, "--repeat", 2, "-o", saved, *options)["ops_replayed"] == 80
    done = [record for record in records(saved, "done") if record["rank"] == 0]
    assert [record["key"][0] for record in done] == list(range(1, 41))
    assert all(record["duration_ns"] > 0 for record in done)
    assert [record["done_ns"] for record in done] == sorted(record["done_ns"] for record in done)


def test_the_run_is_saved_as_a_trace_that_replays(tmp_path, backend):
    program = Program(2)
    for _ in range(3):
        for rank, key in enumerate(program.everywhere("all_reduce", 1 << 18, is_async=True, site="train.py:7")):
            program.wait(rank, key)
            program.add("step", rank=rank)
    saved = tmp_path / "run.msgpack"
    result = assert_verified(program, tmp_path, backend, "-o", saved, repeat=2)

    (row,) = result["op_table"]
    assert (row["kind"], row["max_bytes"], row["count"]) == ("all_reduce", 1 << 20, 6)
    assert row["algbw"] == pytest.approx(2**20 / row["median_us"] / 1e3)
    summary = show(saved)
    assert (summary["origin"], summary["replay_backend"], summary["steps"]) == ("replayed", backend, 6)
    assert [(rank["waits"], rank["unmatched_waits"], rank["end"]["state"]) for rank in summary["ranks"]] == [
        (6, 0, "finished")
    ] * 2
    ops = [op for op in records(saved, "op") if op["rank"] == 1]
    assert [(op["key"], op["site"]) for op in ops] == [([seq, False, 0], "train.py:7") for seq in range(1, 7)]
    assert replay(saved, "cpu")["ops_replayed"] == 12

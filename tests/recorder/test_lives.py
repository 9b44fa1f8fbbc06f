"""Forks, restarts, second inits and servers: each world gets its own trace, and nothing else gets into it."""

from pathlib import Path

import pytest

import commtrace
from commtrace import Trace
from support import python, run, torchrun
from traces import assert_sound, site_of


def worlds(folder: Path) -> list[Trace]:
    ids = {shard.name.partition("-")[0] for shard in folder.glob("*.shard")}
    return [commtrace.load(folder, number) for number in range(1, len(ids) + 1)]


def record(name: str, folder: Path, hook: str = "native") -> list[Trace]:
    result = run(python("lives.py", name, folder), {"COMMTRACE_DIR": folder, "COMMTRACE_HOOK": hook})
    assert "commtrace:" not in result.stderr
    traces = worlds(folder)
    for trace in traces:
        assert_sound(trace, hook)
    return traces


def test_data_loaders_and_forks_leave_the_ranks_shard_alone(tmp_path: Path) -> None:
    (trace,) = record("data_loaders", tmp_path)
    assert [op.kind for op in trace.ops] == ["all_reduce"] * 4 + ["barrier"]
    assert trace.ranks[0].events("step") == []


def test_a_second_init_continues_the_world_unless_the_ranks_change(tmp_path: Path) -> None:
    pair, *singles = record("init_twice", tmp_path)
    groups = [(group.name, group.ranks, group.description, group.init) for group in pair.groups.values()]
    assert groups == [("0", (0, 1), "default_pg", "eager"), ("1", (0,), "first", "eager")] * 2
    for rank in pair.ranks:
        assert [op.key for op in rank.ops] == [(1, False, 0), (1, False, 2)]
        assert [it["pg_id"] for it in rank.events("new_group")] == [0, 1, 2, 3]
        assert {it["site"] for it in rank.events("new_group")[1::2]} == {site_of("lives.py", 'group_desc="first"')}
    assert [it["pg_id"] for it in pair.ranks[1].events("destroy_group")] == [0, 2]
    assert [(trace.world_size, len(trace.ops)) for trace in singles] == [(1, 1), (1, 1)]


def test_a_rendezvous_that_rank_0_hosts_can_be_held_again(tmp_path: Path) -> None:
    (trace,) = record("over_tcp", tmp_path)
    for rank in trace.ranks:
        assert [op.key.pg_id for op in rank.ops] == [it["pg_id"] for it in rank.events("new_group")] == [0, 1, 2, 3]


def test_each_attempt_of_torchrun_is_a_world(tmp_path: Path) -> None:
    run(torchrun("lives.py", "restarted", tmp_path, ranks=2, options=["--max-restarts=1"]), {"COMMTRACE_DIR": tmp_path})
    first, second = worlds(tmp_path)
    assert first.ranks[1].end.exception == "RuntimeError: first attempt"
    assert first.ranks[0].end.state == "died"
    assert_sound(second, "native")
    (warning,) = commtrace.load(tmp_path).warnings
    assert "this is number 2, the last" in warning
    assert "attempt 1" in warning


def test_a_servers_engines_and_hand_built_groups(tmp_path: Path, hook: str) -> None:
    engine, other, across = sorted(record("server", tmp_path, hook), key=lambda trace: -trace.ops[0].in_count)
    for trace, count in ((engine, 11), (other, 10)):
        assert [(group.ranks, group.backend) for group in trace.groups.values()] == [((0, 1), "gloo"), ((1, 0), "gloo")]
        for rank in trace.ranks:
            assert [(op.key.pg_id, op.in_count, op.root) for op in rank.ops] == [
                (0, count, None),
                (1, 2, 1),
                (0, 0, None),
            ]
    assert [(op.rank, op.in_count) for op in across.ops] == [(0, 3), (1, 3)]


def test_the_fake_backend_is_not_recorded(tmp_path: Path, hook: str) -> None:
    (trace,) = record("fake_backend", tmp_path, hook)
    assert ([op.kind for op in trace.ops], len(trace.groups)) == (["barrier"], 1)


def test_a_python_subclass_of_work_behaves_as_before(tmp_path: Path) -> None:
    assert run(python("lives.py", "python_work", tmp_path), {"COMMTRACE_DIR": tmp_path}).stdout.endswith(
        "RuntimeError\n"
    )


def test_record_blocks(tmp_path: Path, hook: str) -> None:
    result = run(python("lives.py", "blocks", tmp_path), {"COMMTRACE_HOOK": hook})
    whole = commtrace.load(tmp_path / "whole")
    assert_sound(whole, hook)
    assert ([op.kind for op in whole.ops], whole.labels) == (["barrier"], {"run": "1"})
    parts = worlds(tmp_path / "part")
    assert [[(op.key.seq, op.in_count) for op in trace.ops] for trace in parts] == [[(1, 2)], [(1, 3)]]
    assert {trace.ranks[0].end.exception for trace in parts} == {"KeyError: 'lost'"}
    assert f"commtrace: nothing is written to {tmp_path / 'nested'}" in result.stderr


@pytest.mark.gpu
def test_eager_split_and_two_backend_groups(tmp_path: Path) -> None:
    run(torchrun("lives.py", "eager_groups", tmp_path), {"COMMTRACE_DIR": tmp_path})
    trace = commtrace.load(tmp_path)
    assert_sound(trace, "native")
    assert [(it.description, it.backend, it.ranks, it.init, it.parent) for it in trace.groups.values()] == [
        ("default_pg", "nccl", (0, 1, 2, 3), "eager", None),
        ("tuned", "nccl", (0, 1), "eager", 0),
        ("half", "nccl", (0, 2), "eager", 0),
        ("half", "nccl", (1, 3), "eager", 0),
        ("both", "gloo", (0, 1, 2, 3), "eager", None),
        ("both", "nccl", (0, 1, 2, 3), "eager", 0),
    ]
    assert (trace.groups[1].options, trace.groups[1].high_priority) == ({"max_ctas": "4"}, True)
    assert [op.key.pg_id for op in trace.ranks[1].ops] == [1, 3, 5, 4]
    assert [it["pg_id"] for it in trace.ranks[2].events("new_group")] == [0, 1, 2, 4, 5]
    (device,), (process,) = trace.ranks[0].events("device"), trace.ranks[0].events("process")
    assert device["uuid"].startswith("GPU-")
    assert process["versions"].keys() >= {"python", "torch", "cuda", "nccl"}

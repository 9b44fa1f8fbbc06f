"""Each kind of call of both servers' pynccl, in new processes, where the servers are imported after the recorder."""

import pytest

import commtrace
import stand_in
from diagnoses import verdicts
from jobs.ports import reserve_port
from serving import notes, search_path
from support import JOBS, python, run
from traces import open_calls

LAUNCHES = 3
SIDES = {"input", "output"}


def record(folder, env, *args, options=()):
    job = python("forked.py", 2, JOBS / "serving/pynccl_forms.py", *args)
    run(["commtrace", "record", "-o", folder / "trace", *options, "--", *job], env | search_path())
    return folder / "trace"


def expected(rank, order):
    """`order` has the communicator's members."""
    peer, second = 1 - rank, order[1]
    once = [
        ("all_reduce", 2, 2, "max", None, None, None),
        ("all_gather", 2, 4, None, None, None, None),
        ("reduce_scatter", 2, 1, None, None, None, None),
        ("broadcast", 1, 1, None, second, None, None),
        ("broadcast", 1, 1, None, order[0], None, 0),
        ("broadcast", 2, 2, None, second, None, 1),
        ("send", 2, 0, None, None, peer, 0),
        ("recv", 0, 2, None, None, peer, 1),
    ]
    return [("all_reduce", 1, 1, None, None, None, None), *once, *once]


def assert_whole(path, order=(0, 1)):
    trace = commtrace.load(path)
    assert (verdicts(path), trace.warnings, notes(trace)) == ([], [], set())
    (pg_id,) = [pg_id for pg_id, group in trace.groups.items() if group.backend != "gloo"]
    assert (trace.groups[pg_id].description, tuple(trace.groups[pg_id].ranks)) == ("pynccl", order)
    for rank in trace.ranks:
        ops = [op for op in rank.ops if op.key.pg_id == pg_id]
        found = [(op.kind, op.in_count, op.out_count, op.reduce_op, op.root, op.peer, op.member) for op in ops]
        assert found == expected(rank.rank, order)
        assert [op.graph is not None for op in ops] == [False] * 9 + [True] * 8
        assert ({op.dtype for op in ops}, open_calls(rank)) == ({"float32"}, [])
        assert len(rank.events("graph_launch")) == LAUNCHES
    return trace


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_calls_have_their_reduce_op_root_and_peer_on_any_nccl(tmp_path, server):
    trace = record(tmp_path, stand_in.for_torch() | {"STAND_IN_NCCL_VERSION": 22105}, server)
    assert_whole(trace)
    run(["replay", trace, "--backend", "cpu", "--verify"])


def test_with_data_each_buffer_is_read(tmp_path):
    trace = assert_whole(record(tmp_path, stand_in.for_torch(), "vllm", options=["--data"]))
    found = [(side, it[side].get("max_abs")) for it in trace.ranks[0].events("data") for side in it.keys() & SIDES]
    assert [value for side, value in found if side == "input"][-5:] == [1, 1, 10, 1, 1]
    assert [value for side, value in found if side == "output"][-6:] == [2, 2, 3, 2, 2, 2]


def test_the_nccl_plugin_does_not_record_them_again(tmp_path):
    trace = assert_whole(record(tmp_path, stand_in.for_torch(), "vllm", options=["--nccl-direct"]))
    assert any(done.get("algorithm") for done in trace.ranks[0].events("done"))


def test_the_members_of_a_communicator_that_torch_does_not_know_are_found(tmp_path):
    port = reserve_port()
    assert_whole(record(tmp_path, stand_in.for_torch(), "vllm", "--stateless", port), order=(1, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--nccl-direct"]])
@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_on_a_gpu(tmp_path, server, options):
    trace = record(tmp_path, {}, server, options=options)
    assert_whole(trace)
    run(["replay", trace, "--verify"])

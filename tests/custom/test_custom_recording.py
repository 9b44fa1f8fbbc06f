"""What a library declares is in the trace, and no declaration harms the job."""

import sys

import pytest

import commtrace
from diagnoses import forked
from support import run
from traces import never_waited, open_calls, site_of, unmatched_waits

JOB = forked("custom_forms.py", ranks=3)


@pytest.fixture(scope="module", params=["native", "portable"])
def recorded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    result = run(JOB, {"COMMTRACE_DIR": folder, "COMMTRACE_HOOK": request.param})
    assert result.stdout.count("recording: True") == 3
    return commtrace.load(folder), result.stderr


def by_name(rank):
    return {op.name: op for op in rank.ops}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("shares", {"like": "all_to_all", "dtype": "int32", "in_splits": (2, 4, 6), "in_count": 12, "out_count": None}),
        ("shares_in_tensors", {"dtype": "uint8", "in_splits": (3, 3, 3), "out_splits": (3, 3, 3), "out_count": 9}),
        ("in_place", {"like": "all_reduce", "dtype": "bfloat16", "out_count": 6, "in_place": True, "reduce_op": "max"}),
        ("part_of_buffer", {"like": "all_gather", "in_count": 2}),
        ("scattered", {"like": "reduce_scatter", "in_count": 6, "out_count": 2}),
        ("fence", {"like": "barrier", "is_async": False}),
        ("rooted", {"like": "broadcast", "root": 2}),
        ("followed", {"is_async": True}),
        ("in_kernel", {"like": "all_reduce", "in_count": 3}),
    ],
)
def test_a_declaration_is_recorded(recorded, name, fields):
    op = by_name(recorded[0].ranks[1])[name]
    assert {field: getattr(op, field) for field in fields} == fields
    assert (op.kind, op.site) == ("custom", site_of("custom_forms.py", f'custom_op("{name}"'))


def test_custom_ops_take_their_keys_among_the_group_s_collectives(recorded):
    for rank in recorded[0].ranks:
        ops = [op for op in rank.ops if op.key.pg_id == 0]
        assert [op.key for op in ops] == [(seq, False, 0) for seq in range(1, len(ops) + 1)]
        assert ops[-1].kind == "barrier"
        assert ("rooted" in by_name(rank)) == (rank.rank > 0)


def test_each_wait_names_its_op(recorded):
    for rank in recorded[0].ranks:
        assert (unmatched_waits(rank), never_waited(rank), open_calls(rank)) == ([], [], [])
        (wait,) = [wait for wait in rank.waits if wait.key == by_name(rank)["followed"].key]
        assert wait.site == site_of("custom_forms.py", "handle.wait(answer")


def test_what_a_custom_op_does_inside_is_not_recorded_again(recorded):
    rank = recorded[0].ranks[1]
    assert not {"covered", "traced"} & by_name(rank).keys()
    assert [(op.kind, op.in_count) for op in rank.ops if op.kind != "custom"] == [("all_reduce", 5), ("barrier", 0)]


def test_an_op_on_a_device_that_its_group_does_not_serve_gets_a_twin_group(recorded):
    trace = recorded[0]
    (pg_id,) = {by_name(rank)["on_device"].key.pg_id for rank in trace.ranks}
    assert (trace.groups[pg_id].backend, list(trace.groups[pg_id].ranks)) == ("custom", [0, 1, 2])


def test_nonsense_gets_a_warning_and_keeps_its_place(recorded):
    trace, stderr = recorded
    ops, notes = by_name(trace.ranks[0]), [note["text"] for note in trace.ranks[0].events("note")]
    bad = [name for name in ops if name and name.startswith("bad_")]
    assert len(bad) == 12
    for name in bad:
        assert (ops[name].like, ops[name].in_count) == (None, None)
        assert f"commtrace: custom op {name} is recorded without its sizes: " in stderr
        assert any(name in note for note in notes)
    assert "send_bytes has 1 numbers, and needs one for each of the group's 3 members" in stderr
    assert "custom op no_group is not recorded: it needs a ProcessGroup, and has str" in stderr


def test_an_exception_in_the_block_is_a_failed_call(recorded):
    for rank in recorded[0].ranks:
        assert [call.get("failed", False) for call in rank.events("return")].count(True) == 1
        assert rank.end.state == "finished"


def test_the_job_runs_the_same_unrecorded():
    result = run(JOB)
    assert result.stdout.count("recording: False") == 3
    assert "commtrace" not in result.stderr


def test_a_declaration_needs_no_torch():
    code = (
        "import sys, commtrace\n"
        "with commtrace.custom_op('op', object(), send_bytes='?', async_op=True) as op: op.runs_on(0)\n"
        "with op.waiting(): print('torch' in sys.modules, commtrace.is_recording())"
    )
    assert run([sys.executable, "-c", code]).stdout == "False False\n"


def test_an_op_on_fake_tensors_is_not_recorded(tmp_path):
    script = """if True:
        import torch, torch.distributed as dist, commtrace
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with torch._subclasses.FakeTensorMode(), commtrace.custom_op("traced", send_bytes=[8]):
            pass
        with commtrace.custom_op("real", send_bytes=[8]):
            pass
    """
    run([sys.executable, "-c", script], {"COMMTRACE_DIR": tmp_path})
    assert [op.name for op in commtrace.load(tmp_path).ops] == ["real"]

"""Memory that the job registered with NCCL is registered in its replay, or the replay says that it is not."""

import pytest

import stand_in
from diagnoses import forked
from programs import Program, records
from support import run

OTHER_KERNELS = "may run on other kernels"


def job(registered, settings=None):
    program = Program(2, **({"registered": registered} if registered else {}))
    for rank in program.ranks:
        program.add("process", rank=rank, settings=settings or {})
    program.everywhere("all_reduce", 5000)
    return program


def difference(result):
    return [(it["recorded"], it["replayed"]) for it in result["differences"] if it["what"] == "registered memory"]


def kinds(calls):
    return [call["as"] for call in calls("registered")]


def test_the_job_says_which_groups_had_memory_registered(stand_in_server, replay, tmp_path):
    env = stand_in_server | stand_in.for_torch() | {"COMMTRACE_DIR": tmp_path / "shards", "STAND_IN_MULTICAST": 1}
    run(forked("registered.py", ranks=2), env)
    groups = {it["description"]: it.get("registered") for it in records(tmp_path / "shards", "group")}
    assert groups == {
        "default_pg": None,
        "pool": "buffers",
        "symmetric": "windows",
        "allocated": "buffers",
        "met": "windows",
    }
    result, _, calls = replay(tmp_path / "shards")
    assert (sorted(kinds(calls)), difference(result)) == (["buffer"] * 4 + ["symmetric window"] * 4, [])


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (job("buffers"), "buffer"),
        (job("windows"), "symmetric window"),
        (job(None, {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"}), "buffer"),
    ],
)
def test_the_ops_run_on_registered_memory(replay, program, kind):
    result, stderr, calls = replay(program, "--verify", STAND_IN_DATA=1)
    assert (kinds(calls), difference(result), OTHER_KERNELS in stderr) == ([kind] * 2, [], False)
    spans = [sorted((it["address"], it["bytes"]) for it in calls(name)) for name in ("allocated", "registered")]
    assert spans[0] == spans[1]


def test_nothing_is_registered_for_a_job_that_did_not(replay):
    assert replay(job(None))[2]("allocated", "registered") == []


def test_ranks_whose_buffers_lie_apart_get_no_window(replay):
    program = job("windows")
    program.op(1, "all_reduce", 50_000, group=program.group([1]))
    result, stderr, calls = replay(program)
    assert (kinds(calls), OTHER_KERNELS in stderr) == (["buffer"] * 2, True)
    assert difference(result) == [("symmetric windows on 1 group", "buffers on 1 group")]


def test_gpus_without_windows_are_told_of(replay):
    _, stderr, calls = replay(job("windows"), STAND_IN_NO_WINDOWS=1)
    assert (kinds(calls), stderr.count("makes no symmetric window")) == (["buffer"] * 2, 1)


def test_default_settings_register_nothing_and_say_so(replay):
    result, stderr, calls = replay(job("buffers"), "--default-settings")
    assert (kinds(calls), difference(result), OTHER_KERNELS in stderr) == ([], [("buffers on 1 group", None)], True)


@pytest.mark.gpu
@pytest.mark.parametrize("registered", ["buffers", "windows"])
@pytest.mark.parametrize("share", ["processes", "threads"])
def test_on_a_gpu(tmp_path, registered, share):
    run(["replay", job(registered).save(tmp_path), "--backend", "nccl", "--share-gpu", share, "--verify"])

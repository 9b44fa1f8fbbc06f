"""The nccl backend's calls move the right data, whatever the NCCL and the GPU. The stand-in plays both."""

import pytest

import stand_in
from programs import Program

DATA = {"STAND_IN_DATA": 1, "STAND_IN_GPUS": "abc"}


def functions(calls):
    return {call["function"] for call in calls() if "count" in call}


def test_an_nccl_without_an_all_to_all_gets_messages(on_stand_in, calls):
    program = Program(3)
    program.everywhere("all_to_all", 30, dtype="bfloat16")
    older = stand_in.folder(without="ncclAlltoAll")
    assert on_stand_in(program, "--verify", "--nccl", older, status=0, **DATA)[0]["verified"]
    assert functions(calls) == {"ncclSend", "ncclRecv"}
    assert on_stand_in(program, "--verify", status=0, **DATA)[0]["verified"]
    assert len(calls("ncclAlltoAll")) == 3


@pytest.mark.parametrize("share", ["processes", "threads"])
def test_a_root_keeps_its_own_share(on_stand_in, calls, share):
    program = Program(3)
    for rank in program.ranks:
        program.op(rank, "gather", 10, 30 * (rank == 1), root=1)
        program.op(rank, "scatter", 60 * (rank == 2), 20, root=2)
    assert on_stand_in(program, "--verify", status=0, share=share, STAND_IN_DATA=1)[0]["verified"]
    to_itself = [call["count"] for call in calls("ncclSend") if call["peer"] == call["rank"]]
    assert sorted(to_itself) == ([10, 20] if share == "threads" else [])


@pytest.mark.parametrize(
    ("nccl2", "expected"), [(True, {"ncclBroadcast", "ncclReduce"}), (False, {"ncclAllGather", "ncclReduceScatter"})]
)
def test_a_list_of_equal_tensors_goes_as_the_jobs_backend_sent_it(on_stand_in, calls, nccl2, expected):
    program = Program(3, nccl2=nccl2)
    for rank in program.ranks:
        program.op(rank, "all_gather", 10, 30, scattered=True)
        program.op(rank, "reduce_scatter", 30, 10, scattered=True)
    assert on_stand_in(program, "--verify", status=0, **DATA)[0]["verified"]
    assert functions(calls) == expected


@pytest.mark.parametrize(("capability", "skipped"), [(8, 2), (9, 0)])
def test_fp8_is_reduced_only_from_hopper_on(on_stand_in, calls, capability, skipped):
    program = Program(2)
    program.everywhere("all_reduce", 8, dtype="float8_e4m3fn")
    program.everywhere("broadcast", 8, dtype="float8_e4m3fn", root=0)
    result, stderr = on_stand_in(program, "--allow-skips", status=0, STAND_IN_CAPABILITY=capability)
    assert (result["ops_skipped"], "compute capability 9.0" in stderr) == (skipped, skipped > 0)
    assert (len(calls("ncclAllReduce")), len(calls("ncclBroadcast"))) == (2 - skipped, 2)


def test_calls_that_stay_in_progress_are_waited_for(on_stand_in, calls):
    program = Program(3, init="eager")
    pair = program.group([0, 2], init="eager", parent=0)
    for rank in program.ranks:
        for group in (0, pair):
            program.add("new_group", rank=rank, pg_id=group)
            program.add("return", rank=rank)
        program.op(rank, "all_reduce", 8)
        program.op(rank, "all_to_all", 6, 6, scattered=True)
    for rank in (0, 2):
        program.op(rank, "all_reduce", 8, group=pair)
    result, _ = on_stand_in(program, "--verify", status=0, NCCL_COMM_BLOCKING=0, STAND_IN_IN_PROGRESS_MS=30, **DATA)
    assert (result["verified"], result["ops_replayed"]) == (True, 8)
    assert sorted(call["color"] < 0 for call in calls("ncclCommSplit")) == [False, False, True]
    assert {call["is_blocking"] for call in calls("created")} == {False}
    # NCCL 2.14 to 2.16 refuse a configuration that leaves this unset.
    assert {call["config"]["blocking"] for call in calls("ncclCommInitRankConfig", "ncclCommSplit")} == {1}

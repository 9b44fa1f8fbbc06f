"""Ranks that share a GPU, as threads or as processes. The stand-in plays CUDA and NCCL, unless a test needs a GPU."""

import pytest

from programs import Program, replay
from stand_in import KILLS, NEVER_ENDS


def all_reduces(ranks, streams=1, **group):
    program = Program(ranks, **group)
    for stream in range(streams):
        program.everywhere("all_reduce", 8, stream=stream)
    return program


def ran_on(program, uuids):
    for rank, uuid in enumerate(uuids):
        program.add("process", rank=rank, host="node", pid=100 + rank)
        program.add("device", rank=rank, kind="cuda", uuid=uuid)
    return program


def with_a_graph():
    program = all_reduces(2)
    for rank in program.ranks:
        program.add("graph_capture", rank=rank, graph=0)
        program.op(rank, "all_reduce", 8, graph=0)
        for _ in range(3):
            program.add("graph_launch", rank=rank, graph=0)
    return program


def lacks_an_op():
    program = all_reduces(2)
    program.op(0, "all_reduce", NEVER_ENDS)
    return program


@pytest.mark.parametrize(
    ("program", "options", "how", "why"),
    [
        (all_reduces(2), (), "threads", "run at once"),
        (ran_on(all_reduces(2), "xy"), (), "threads", "run at once"),
        (ran_on(all_reduces(2), "xx"), (), "processes", "the job's own ranks did"),
        (all_reduces(2), ("--init", "eager"), "processes", "--init"),
        (with_a_graph(), ("--graphs", "on"), "processes", "CUDA graphs"),
        (lacks_an_op(), ("--hang-timeout", 1), "processes", "may hang"),
    ],
)
def test_the_default_is_what_is_faithful_and_says_so(on_stand_in, program, options, how, why):
    result, stderr = on_stand_in(program, *options, status=None, share="auto")
    assert (result["share_gpu"], result["processes"]) == (how, 1 if how == "threads" else 2)
    (note,) = [line for line in stderr.splitlines() if "share a GPU" in line]
    assert f"as {how}" in note
    assert why in note


def test_ranks_with_gpus_of_their_own_share_nothing(on_stand_in, calls):
    result, stderr = on_stand_in(all_reduces(2), status=0, share="threads", STAND_IN_GPUS="ab")
    assert (result["share_gpu"], result["gpus"], result["processes"]) == (None, 2, 2)
    assert "share a GPU" not in stderr
    assert {call["host"] for call in calls("created")} == {"unset"}


def test_each_thread_has_an_nccl_of_its_own(on_stand_in, calls):
    result, _ = on_stand_in(all_reduces(8), status=0, share="threads")
    assert (result["ops_replayed"], result["processes"]) == (8, 1)
    members = sorted((call["rank"], call["host"]) for call in calls("created") if call["size"] == 8)
    assert members == [(rank, f"commtrace-rank{rank}") for rank in range(8)]


def test_threads_create_and_connect_everything_before_any_op(on_stand_in, calls):
    program = all_reduces(3, init="eager")
    program.op(0, "send", 64, peer=2)
    program.op(2, "recv", 64, peer=0)
    late = program.group([0, 1, 2])
    for rank in program.ranks:
        program.op(rank, "gather", 64, 192 if rank == 1 else 0, root=1, group=late)
    on_stand_in(program, status=0, share="threads")
    made = calls("created", "ncclSend", "ncclRecv")
    phases = [0 if call["function"] == "created" else 1 if call["count"] == 1 else 2 for call in made]
    assert phases == sorted(phases)
    for function, source, target in (("ncclSend", "rank", "peer"), ("ncclRecv", "peer", "rank")):
        opened = sorted((call[source], call[target]) for call in calls(function) if call["count"] == 1)
        assert opened == [(0, 1), (0, 2), (2, 1)]


@pytest.mark.parametrize(
    ("program", "env", "processes"),
    [
        (all_reduces(8, streams=4), {}, 1),
        (all_reduces(8, streams=5), {}, 2),
        (all_reduces(8), {"NCCL_MIN_NCHANNELS": 32}, 3),
        (all_reduces(8, options={"min_ctas": "16"}), {}, 2),
        (all_reduces(8), {"STAND_IN_GPUS": "ab"}, 2),
    ],
)
def test_a_process_takes_only_ranks_that_can_all_run_at_once(on_stand_in, program, env, processes):
    result, _ = on_stand_in(program, status=0, share="threads", **env)
    assert (result["share_gpu"], result["processes"]) == ("threads", processes)


def test_threads_run_a_graphs_ops_one_by_one(on_stand_in, calls):
    result, stderr = on_stand_in(with_a_graph(), status=0, share="auto")
    assert (result["share_gpu"], result["ops_replayed"]) == ("threads", 8)
    assert "one by one" in stderr
    assert calls("cuGraphInstantiate") == []


def test_threads_get_every_queue_whatever_the_job_had(on_stand_in):
    program = all_reduces(2)
    for rank in program.ranks:
        program.add("process", rank=rank, settings={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    result, _ = on_stand_in(program, status=0, share="threads")
    assert {"what": "CUDA_DEVICE_MAX_CONNECTIONS", "recorded": "1", "replayed": "32"} in result["differences"]


def test_threads_hang_with_a_warning_and_a_diagnosis(on_stand_in):
    result, stderr = on_stand_in(lacks_an_op(), "--hang-timeout", 1, status=3, share="threads")
    assert (result["status"], [stuck["ranks"] for stuck in result["stuck"]]) == ("hung", [[0]])
    assert "warning: threads create their communicators beforehand" in stderr


def test_a_crash_of_threads_points_to_processes(on_stand_in):
    program = all_reduces(2)
    program.everywhere("all_reduce", KILLS)
    assert "--share-gpu processes" in on_stand_in(program, status=1, share="threads")[0]["error"]


@pytest.mark.gpu
def test_a_thread_that_runs_far_ahead_holds_up_no_other(tmp_path):
    program = Program(4)
    for number in range(3000):
        for rank in program.ranks:
            program.op(rank, "all_reduce", 8 + number % 2, t_ns=10**9 * (rank == 1 and number > 0))
    result = replay(program.save(tmp_path), "nccl", "--share-gpu", "threads", "--hang-timeout", 10)
    assert result["ops_replayed"] == 4 * 3000

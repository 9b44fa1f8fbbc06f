"""What the nccl backend asks of CUDA and NCCL so that a replay runs as the job did. The stand-in plays both."""

import pytest

from programs import Program
from stand_in.listing import config_of

SETTINGS = {
    "NCCL_ALGO": "^Tree",
    "NCCL_BUFFSIZE": "1048576",
    "NCCL_PROTO": "/tmp/not a word",
    "NCCL_SOCKET_IFNAME": "eth7",
    "NCCL_IB_HCA": "mlx5_0",
    "NCCL_NET_PLUGIN": "theirs",
    "NCCL_DEBUG_FILE": "log",
    "NCCL_COMM_ID": "elsewhere:1",
}


def variables(calls):
    return {call["variable"] for call in calls("getenv")}


def tuning(calls):
    """What the creation of each communicator sets, and the priority of each stream that has one."""
    configs = [config_of(call) for call in calls("ncclCommInitRank", "ncclCommInitRankConfig")]
    return configs, {call["priority"] for call in calls("cuStreamCreateWithPriority")}


def graph_calls(calls):
    return [(call["function"], call["ops"]) for call in calls("cuGraphInstantiate", "cuGraphLaunch")]


def tuned_job():
    program = Program(1, options={"max_ctas": "4", "net_name": "IB"}, high_priority=True)
    program.add("process", rank=0, host="node7", settings=SETTINGS, versions={"nccl": "2.21.5"})
    program.wait(0, program.op(0, "all_reduce", 8, is_async=True))
    return program


def test_the_jobs_tuning_applies_and_nothing_that_names_a_host_a_device_or_a_file(on_stand_in, calls):
    result, _ = on_stand_in(tuned_job(), status=0)
    assert variables(calls) == {"NCCL_ALGO=^Tree", "NCCL_BUFFSIZE=1048576", "NCCL_SOCKET_IFNAME=lo"}
    assert tuning(calls) == ([{"blocking": 1, "max_ctas": 4}], {-100})
    differences = {it["what"]: (it["recorded"], it["replayed"]) for it in result["differences"]}
    assert differences == {
        "placement": ("1 rank on 1 host with no GPU", "1 rank on 1 host with 1 × stand-in"),  # noqa: RUF001
        "nccl": ("2.21.5", "2.28.9"),
        "NCCL_PROTO": ("/tmp/not a word", None),
        "NCCL_IB_HCA": ("mlx5_0", None),
        "NCCL_NET_PLUGIN": ("theirs", None),
        "NCCL_SOCKET_IFNAME": ("eth7", "lo"),
    }


def test_the_users_settings_come_first(on_stand_in, calls):
    result, _ = on_stand_in(tuned_job(), status=0, NCCL_BUFFSIZE=4096, NCCL_ALGO="")
    assert variables(calls) == {"NCCL_BUFFSIZE=4096", "NCCL_SOCKET_IFNAME=lo"}
    assert {"what": "NCCL_BUFFSIZE", "recorded": "1048576", "replayed": "4096"} in result["differences"]


def test_default_settings_leave_out_the_jobs(on_stand_in, calls):
    result, _ = on_stand_in(tuned_job(), "--default-settings", status=0)
    assert (variables(calls), tuning(calls)) == ({"NCCL_SOCKET_IFNAME=lo"}, ([{"blocking": 1}], {-100}))
    assert {"NCCL_ALGO", "options"} <= {it["what"] for it in result["differences"]}


@pytest.mark.parametrize(("init", "idle_bytes"), [("lazy", None), ("eager", 16 << 20)])
def test_start_up_is_measured_both_ways(on_stand_in, init, idle_bytes):
    program = Program(2)
    program.group([0, 1])
    program.everywhere("all_reduce", 8)
    result, _ = on_stand_in(program, "--init", init, status=0)
    rows = [(row["used"], row["memory_bytes"], row["time_s"] is not None) for row in result["start_up"]]
    assert rows == [(True, 16 << 20, True), (False, idle_bytes, init == "eager")]


def graph_job(warm):
    """A graph with a branch on a side stream and one on the communicator's, launched four times among eager ops."""
    program = Program(1)
    if warm:
        program.wait(0, program.op(0, "all_reduce", 8, is_async=True))
    program.add("graph_capture", rank=0, graph=0, stream=1)
    program.add("event_record", rank=0, id=0, stream=1, graph=0)
    program.add("stream_wait", rank=0, id=0, stream=2, graph=0)
    program.op(0, "all_reduce", 8, stream=2, graph=0)
    unwaited = program.op(0, "all_reduce", 16, is_async=True, stream=1, graph=0)
    program.op(0, "all_reduce", 32, stream=1, graph=0)
    for _ in range(4):
        program.add("graph_launch", rank=0, graph=0)
        program.wait(0, unwaited, stream=3)
        program.add("stream_wait", rank=0, id=0, stream=2)
        program.op(0, "all_reduce", 8, is_async=True)
        program.add("host_sync", rank=0)
    return program


@pytest.mark.parametrize(("warm", "launches"), [(True, 8), (False, 7)])
def test_a_graph_is_captured_once_and_never_in_a_first_use(on_stand_in, calls, warm, launches):
    result, stderr = on_stand_in(graph_job(warm), "--repeat", 2, status=0)
    assert graph_calls(calls) == [("cuGraphInstantiate", 3)] + [("cuGraphLaunch", 3)] * launches
    assert result["ops_replayed"] == 2 * (16 + warm)
    assert "compute inside a graph is not replayed" in stderr


def test_graphs_off_runs_their_ops_one_by_one(on_stand_in, calls):
    result, _ = on_stand_in(graph_job(True), "--graphs", "off", status=0)
    assert (result["ops_replayed"], graph_calls(calls)) == (17, [])


def test_a_graphs_first_gap_on_an_idle_stream_is_told_when_it_began(on_stand_in, calls):
    program = Program(1)
    program.op(0, "all_reduce", 8, t_ns=0)
    program.add("graph_capture", rank=0, graph=0)
    key = program.op(0, "all_reduce", 8, graph=0)
    for launch in range(1, 4):
        t_ns = launch * 10_000_000
        program.add("host_sync", rank=0, t_ns=t_ns)
        program.add("graph_launch", rank=0, graph=0, t_ns=t_ns)
        program.add("done", rank=0, key=key, launch=launch, done_ns=t_ns + 2_000_000, duration_ns=1000)
        program.add("done", rank=0, key=None, launch=launch, done_ns=t_ns + 3_000_000, duration_ns=3_000_000)
    on_stand_in(program, status=0)
    *_, first, last = (call["note"] for call in calls("compute_in_graph"))
    assert (first > 0, last) == (True, 0)
    assert [call["note"] for call in calls("compute") if call["note"]] == [first] * 3


def test_a_kernel_is_asked_for_the_recorded_time_less_its_launch(on_stand_in, calls):
    program = Program(1)
    program.op(0, "all_reduce", 8, t_ns=0)
    program.add("compute", rank=0, duration_ns=30_000_000, t_ns=30_000_000)
    program.op(0, "all_reduce", 8, t_ns=30_000_000)
    on_stand_in(program, status=0)
    assert [call["ns"] for call in calls("compute") if call["ns"]] == [30_000_000 - 3_000]


@pytest.mark.parametrize(
    ("share", "gpus", "asked_us"),
    [("processes", "a", [3100, 63_500]), ("processes", "ab", [3200, 64_000]), ("threads", "a", [3200, 64_000])],
)
def test_gaps_end_early_only_where_processes_take_turns(on_stand_in, calls, share, gpus, asked_us):
    program = Program(2)
    program.everywhere("all_reduce", 8, t_ns=0)
    for duration_ns in (3_200_000, 64_000_000):
        program.add("compute", rank=0, duration_ns=duration_ns, t_ns=0)
        program.everywhere("all_reduce", 8, t_ns=0)
    on_stand_in(program, status=0, share=share, STAND_IN_GPUS=gpus)
    assert [call["ns"] for call in calls("compute") if call["ns"]] == [us * 1000 - 3_000 for us in asked_us]


def test_long_gaps_are_no_hang(on_stand_in):
    program = Program(1)
    program.op(0, "all_reduce", 8, t_ns=0)
    program.add("compute", rank=0, duration_ns=1_500_000_000, t_ns=1_500_000_000)
    program.op(0, "all_reduce", 8, t_ns=1_500_000_000)
    result, _ = on_stand_in(program, "--hang-timeout", 0.7, status=0)
    assert result["wall_s"] > 2.9

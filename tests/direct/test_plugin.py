"""The plugin's C interface, driven by a stand-in for NCCL through the cases that a real one seldom shows."""

import signal
import sys
import textwrap
from pathlib import Path

import pytest

import commtrace
from diagnoses import check, verdicts
from programs import replay, show
from support import JOBS, run, started
from traces import load_if_there, open_calls

PLUGIN = Path(commtrace.__file__).with_name("libnccl_profiler_commtrace.so")


def completed(folder):
    """The seq of each op of the first rank that has a `done` record."""
    return sorted(done["key"][0] for done in commtrace.load(folder).ranks[0].events("done"))


def notes(rank):
    return " ".join(note["text"] for note in rank.events("note"))


@pytest.mark.parametrize("version", [5, 6, 7])
def test_every_version_of_the_interface_gives_every_kind(job, tmp_path, version):
    script = """
        rank = ranks([0, 1])
        comm = nccl.join(b"a", 2, rank)
        names = "AllReduce AllGather ReduceScatter AlltoAll Broadcast Reduce Gather Scatter"
        for dtype, name in enumerate(names.split()):
            call(name, comm, 1, dtype=dtype)
        call(["Send", "Recv"][rank], comm, 1 - rank, dtype=10)
        call("PutSignal", comm)
        nccl("ncclCommDestroy", comm)
    """
    run(*job(script, STAND_IN_VERSION=version))
    first, second = commtrace.load(tmp_path).ranks
    assert [(op.kind, op.dtype, op.in_count, op.out_count, op.root) for op in second.ops] == [
        ("all_reduce", "int8", 8, 8, None),
        ("all_gather", "uint8", 8, 16, None),
        ("reduce_scatter", "int32", 16, 8, None),
        ("all_to_all", "uint32", 16, 16, None),
        ("broadcast", "int64", 8, 8, 1),
        ("reduce", "uint64", 8, 8, 1),
        ("gather", "float16", 8, 16, 1),
        ("scatter", "float32", 16, 8, 1),
        ("recv", "float8_e4m3fn", 0, 8, None),
    ]
    assert [op.key for op in first.ops] == [(seq, False, 0) for seq in range(1, 9)] + [(1, True, 0)]
    assert [(op.in_count, op.out_count) for op in first.ops[6:8]] == [(8, 0), (0, 8)]
    assert "NCCL's PutSignal are not in the trace" in notes(first)
    assert replay(tmp_path, "cpu", "--verify")["ops_replayed"] == 18


def test_one_thread_that_drives_several_devices_is_several_ranks(job, tmp_path):
    script = """
        comms = []
        for device in range(3):
            cuda.cuCtxSetCurrent(device + 1)
            comms.append(nccl.join(b"a", 3, device))
        with nccl.group():
            for comm in comms:
                call("AllReduce", comm)
    """
    run(*job(script, STAND_IN_GPUS="abc"))
    ranks = commtrace.load(tmp_path).ranks
    assert [(rank.events("device")[0]["index"], len(rank.ops), rank.end.state) for rank in ranks] == [
        (device, 1, "finished") for device in range(3)
    ]
    assert all(rank.ops[0].done_ns and "separate batches" not in notes(rank) for rank in ranks)


def test_processes_are_joined_by_a_chain_of_communicators(job, tmp_path):
    script = """
        rank = ranks(range(4))
        row, column = nccl.join(b"row%d" % (rank // 2), 2, rank % 2), nccl.join(b"col%d" % (rank % 2), 2, rank // 2)
        with nccl.group():
            call("AllReduce", row, count=rank // 2 + 1)
            call("Broadcast", column, 1)
    """
    run(*job(script))
    trace = commtrace.load(tmp_path)
    assert sorted(sorted(group.ranks) for group in trace.groups.values()) == [[0, 1], [0, 2], [1, 3], [2, 3]]
    assert all(rank.ops[1].root == trace.groups[rank.ops[1].key.pg_id].ranks[1] for rank in trace.ranks)
    assert "separate batches" in notes(trace.ranks[0])
    assert replay(tmp_path, "cpu", "--verify")["ops_replayed"] == 8


def test_a_new_communicator_after_the_last_has_gone_begins_a_new_world(job, tmp_path):
    script = """
        for count in (1, 2):
            comm = nccl.join(b"%d" % count, 1, 0)
            for _ in range(count):
                call("AllReduce", comm)
            nccl("ncclCommDestroy", comm)
    """
    run(*job(script))
    assert [show(tmp_path, "--world", world)["ranks"][0]["ops"] for world in (1, 2)] == [
        {"all_reduce": n} for n in (1, 2)
    ]


def test_an_op_of_a_non_blocking_communicator_is_done_only_after_its_launch(job, tmp_path):
    script = """
        comm = nccl.join(b"a", 1, 0)
        call("AllReduce", comm)
        nccl("ncclCommDestroy", comm)
    """
    run(*job(script, STAND_IN_LATE=1))
    (op,) = commtrace.load(tmp_path).ranks[0].ops
    assert op.done_ns - op.t_ns >= 15_000_000, "the stand-in launches 20 ms after the call"


BROADCAST_AND_A_PAUSE = """
    import time
    comm = nccl.join(b"a", 1, 0)
    call("Broadcast", comm)
    time.sleep(0.2)
    call("AllReduce", comm)
    call("Broadcast", comm)
    nccl("ncclCommDestroy", comm)
"""


@pytest.mark.parametrize(
    "env",
    [
        {"STAND_IN_SILENT": "Broadcast"},
        {"STAND_IN_SILENT": "Broadcast", "STAND_IN_INIT_ALL": 1},
        {"STAND_IN_COPIES": "Broadcast", "STAND_IN_VERSION": 6},
        {"STAND_IN_COPIES": "Broadcast", "STAND_IN_VERSION": 6, "STAND_IN_LATE": 1},
    ],
    ids=["unreported", "unreported-init-all", "copy-engines", "copy-engines-non-blocking"],
)
def test_an_op_without_a_kernel_launch_event_is_followed_from_its_own_launch(job, tmp_path, env):
    run(*job(BROADCAST_AND_A_PAUSE, **env))
    first, second, last = commtrace.load(tmp_path).ranks[0].ops
    assert first.ready_ns <= first.done_ns < second.t_ns, "the pause is no part of it"
    assert last.ready_ns <= last.done_ns


def test_an_unreported_launch_of_a_non_blocking_communicator_is_done_by_the_next_call_and_has_no_times(job, tmp_path):
    run(*job(BROADCAST_AND_A_PAUSE, STAND_IN_SILENT="Broadcast", STAND_IN_LATE=1))
    assert completed(tmp_path) == [1, 2]
    assert [op.done_ns is None for op in commtrace.load(tmp_path).ranks[0].ops[:2]] == [True, False]


@pytest.mark.parametrize("env", [{}, {"STAND_IN_INIT_ALL": 1}, {"STAND_IN_LATE": 1}])
def test_an_op_with_an_unreported_launch_is_not_done_while_it_hangs(job, tmp_path, env):
    script = """
        comm = nccl.join(b"a", 1, 0)
        for _ in range(3):
            call("Broadcast", comm)
        os._exit(0)
    """
    run(*job(script, STAND_IN_SILENT="Broadcast", STAND_IN_INCOMPLETE="Broadcast:2", **env))
    assert completed(tmp_path) == [1]


def test_no_marker_for_an_unreported_launch_goes_into_a_later_capture(job, tmp_path):
    script = """
        comm = nccl.join(b"a", 1, 0)
        call("Broadcast", comm)
        with nccl.group():  # which waits for the launch
            pass
        cuda.cuStreamBeginCapture_v2(stream, 0)
        call("AllReduce", comm)
        with nccl.group():
            pass
        cuda.cuStreamEndCapture(stream, None)
        cuda.cuStreamCreate(ctypes.byref(stream), 0)
        call("AllReduce", comm)
        nccl("ncclCommDestroy", comm)
    """
    run(*job(script, STAND_IN_SILENT="Broadcast", STAND_IN_LATE=1, STAND_IN_ABORT_ON_CAPTURED_EVENT=1))
    assert completed(tmp_path) == [1, 3]


def test_a_capture_is_recorded_with_the_peers_that_its_launch_tells(job, tmp_path):
    script = """
        rank = ranks([0, 1])
        comm = nccl.join(b"a", 2, rank)
        cuda.cuStreamBeginCapture_v2(stream, 0)
        call("AllReduce", comm)
        call(["Send", "Recv"][rank], comm, 1 - rank)
        cuda.cuStreamEndCapture(stream, None)
        cuda.cuGraphLaunch(None)
        cuda.cuGraphLaunch(None)
    """
    run(*job(script, STAND_IN_ABORT_ON_CAPTURED_EVENT=1))
    rank = commtrace.load(tmp_path).ranks[0]
    assert [(op.kind, op.graph, op.peer) for op in rank.ops] == [("all_reduce", 0, None), ("send", 0, 1)]
    assert (len(rank.events("source")), rank.events("done")) == (1, [])
    assert "its launches are missing" in notes(rank)


def test_a_hang_before_nccl_tells_the_peers_is_ended_and_blamed_on_the_absent_rank(job, tmp_path):
    script = """
        import time
        rank = ranks(range(4))
        comm = nccl.join(b"a", 4, rank)
        if rank == 2:
            time.sleep(100)
        with nccl.group():
            call("Send", comm, (rank + 1) % 4)
            call("Recv", comm, (rank - 1) % 4)
    """
    command, env = job(script, STAND_IN_STUCK=1)
    trace = tmp_path / "trace.msgpack"
    run(["commtrace", "record", "--hang-timeout", 2, "-o", trace, "--", *command], env, status=3)
    diagnosis = check(trace)
    assert {tuple(found["culprits"]) for found in diagnosis["findings"] if found["severity"] == "error"} == {(2,)}
    assert any("those are guesses" in note for note in diagnosis["notes"])
    assert [op.peer for op in commtrace.load(trace).ranks[0].ops] == [None, None]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_call_is_in_the_shard_before_it_can_hang(job, tmp_path, number):
    with started(*job('call("Send", nccl.join(b"a", 1, 0))', STAND_IN_STUCK=1)) as running:
        running.until(lambda: ((trace := load_if_there(tmp_path)) and trace.ranks[0].ops) or None)
        running.process.send_signal(number)
        assert running.process.wait() == -number
    (rank,) = commtrace.load(tmp_path).ranks
    assert (open_calls(rank), rank.end.state) == (["op"], "died")
    assert rank.end.signal == (None if number == signal.SIGKILL else number)


def test_a_worker_that_leaves_by_os_exit_has_finished(job, tmp_path):
    run(*job('call("AllReduce", nccl.join(b"a", 1, 0)); os._exit(0)'))
    assert [rank.end.state for rank in commtrace.load(tmp_path).ranks] == ["finished"]


def test_a_communicator_with_unrecorded_members_is_not_checked(job, tmp_path):
    script = """
        rank = ranks([0, 1])
        world, wider = nccl.join(b"a", 4, rank), nccl.join(b"b", 3, 2 - rank)
        call("AllReduce", wider, count=1 + rank)
    """
    run(*job(script))
    result = run(["commtrace", "check", tmp_path], status=1)
    assert "not all members of group 0, an NCCL communicator, were recorded" in result.stderr
    assert "size_mismatch" not in [found["kind"] for found in check(tmp_path)["findings"]]


def test_a_shard_that_has_dropped_its_oldest_ops_still_pairs_sends_with_receives(job, tmp_path):
    script = """
        rank = ranks([0, 1])
        world, back = nccl.join(b"a", 2, rank), nccl.join(b"b", 2, 1 - rank)
        alone = nccl.join(b"c%d" % rank, 1, 0)
        for step in range(12000):
            call(["Send", "Recv"][rank], back, rank, count=1 + step % 7)
            call("Broadcast", back, 0)
            if rank == 0:  # so that its shard begins later than the other's
                call("AllReduce", alone)
    """
    run(*job(script, COMMTRACE_MAX_SIZE="512KiB"))
    assert verdicts(tmp_path) == []
    said = [{it.get("is_send", False) for it in rank.events("source")} for rank in commtrace.load(tmp_path).ranks]
    assert said == [{True}, {False}]
    report = replay(tmp_path, "cpu", "--verify", "--pace", "none")
    assert report["status"] == "completed"
    assert 1000 < report["ops_replayed"] < 30000


def test_settings_come_from_the_environment_and_a_bad_one_only_warns(job, tmp_path):
    env = {"COMMTRACE_LABELS": "run=7, net=ib", "COMMTRACE_TIMING": "off", "COMMTRACE_MAX_SIZE": "lots"}
    command, env = job('call("AllReduce", nccl.join(b"a", 1, 0)); sys.exit(5)', NCCL_ALGO="Ring", **env)
    assert "COMMTRACE_MAX_SIZE is ignored" in run(command, env, status=5).stderr
    trace = commtrace.load(tmp_path)
    (rank,) = trace.ranks
    assert (trace.labels, rank.end.exit_code, rank.ops[0].ready_ns) == ({"run": "7", "net": "ib"}, 5, None)
    assert rank.events("process")[0]["settings"].keys() >= {"NCCL_ALGO"}
    assert "NCCL_PROFILER_PLUGIN" not in rank.events("process")[0]["settings"]


@pytest.mark.parametrize("folder", ["", "/proc/nowhere"])
def test_a_job_goes_on_where_nothing_can_be_recorded(job, tmp_path, folder):
    script = 'call("AllReduce", comm := nccl.join(b"a", 1, 0)); nccl("ncclCommDestroy", comm); print("went on")'
    result = run(*job(script, COMMTRACE_DIR=folder, COMMTRACE_SPOOL="off", NCCL_PROFILER_PLUGIN=PLUGIN))
    assert (result.stdout, "goes on unrecorded" in result.stderr) == ("went on\n", bool(folder))


def test_a_call_inside_a_declared_op_is_recorded_once(stand_ins, tmp_path):
    script = f"""
        import sys, torch, torch.distributed as dist, commtrace
        sys.path.insert(0, {str(JOBS)!r})
        from pynccl import Nccl
        nccl, comm = Nccl(), None
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for folder in ("first", "second"):
            with commtrace.record(folder, nccl_direct=True, idle_groups=["direct"] * (folder == "first")):
                comm = comm or nccl.join(b"a", 1, 0)
                with commtrace.custom_op("fused", send_bytes=[8], recv_bytes=[8]):
                    nccl("ncclAllGather", 0, 0, 8, 1, comm, 0)
                nccl("ncclAllReduce", 0, 0, 8, 7, 0, comm, 0)
    """
    run([sys.executable, "-c", textwrap.dedent(script)], {"STAND_IN_NCCL": stand_ins / "libnccl.so.2"}, cwd=tmp_path)
    for folder in ("first", "second"):
        assert [op.kind for op in commtrace.load(tmp_path / folder).ranks[0].ops] == ["custom", "all_reduce"]
        (direct,) = (group for group in commtrace.load(tmp_path / folder).groups.values() if group.comm_id)
        assert direct.idle == (folder == "first")


def test_a_communicator_made_after_the_chosen_steps_begins_no_other_world(stand_ins, tmp_path):
    script = f"""
        import sys, time, torch, torch.distributed as dist, commtrace
        sys.path.insert(0, {str(JOBS)!r})
        from pynccl import Nccl
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        commtrace.step()
        while commtrace._native.is_recording():
            time.sleep(0.05)
        nccl = Nccl()
        nccl("ncclAllReduce", 0, 0, 8, 7, 0, nccl.join(b"a", 1, 0), 0)
    """
    env = {"COMMTRACE_DIR": tmp_path, "COMMTRACE_NCCL_DIRECT": 1, "COMMTRACE_STEPS": "0..1"}
    run([sys.executable, "-c", textwrap.dedent(script)], env | {"STAND_IN_NCCL": stand_ins / "libnccl.so.2"})
    assert [op.kind for op in commtrace.load(tmp_path).ops] == ["barrier"]

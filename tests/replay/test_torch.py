"""The torch backend: on gloo, on gloo playing a library that has streams (see faulty_torch/), and on NCCL.

Each rank imports torch, which takes seconds, so a test puts as much as it can into one replay.
"""

import json
import signal
import sys
import time
from pathlib import Path

import pytest

from op_kinds import add_every_kind, add_every_reduction
from programs import Program, has_issued, records, show
from support import processes_using, run, started

FAULTY = {"PYTHONPATH": Path(__file__).with_name("faulty_torch")}
NEVER_ENDS, RAISES, KILLS, CORRUPTS = 10001, 10002, 10003, 10004
MS = 1_000_000
NCCL = pytest.param("nccl", marks=pytest.mark.gpu)


@pytest.fixture
def on_torch(scratch, tmp_path):
    """Give a replay's result and standard error, once it is seen to leave nothing behind."""

    def replay(program, library, *options, status=0):
        env = FAULTY | {"TMPDIR": scratch}
        if library == "streams":
            library, env["STAND_IN_LOG"] = "gloo", tmp_path / "device.log"
        command = ["replay", program.save(tmp_path), "--backend", "torch", "--torch-backend", library, "--json"]
        result = run([*command, *options], env, status=status)
        assert (processes_using(scratch), list(scratch.iterdir())) == ([], [])
        assert result.stdout, result.stderr
        return json.loads(result.stdout), result.stderr

    return replay


def all_reduces(*counts, **group):
    program = Program(2, **group)
    for count in counts:
        program.everywhere("all_reduce", count)
    return program


def every_op():
    program, members = Program(3), [2, 0]
    add_every_kind(program, program.ranks, 0, 30_001, in_place=True)
    add_every_kind(program, members, program.group(members), 7, dtype="complex64", is_async=True)
    add_every_kind(program, [1], program.group([1]), 5, dtype="int64")
    add_every_reduction(program)
    gloo = program.group(program.ranks, backend="gloo")
    for rank in program.ranks:
        program.op(rank, "reduce_scatter", 30, 10, dtype="int16", reduce_op="avg")
        shares = [3, 0, 9000]
        whole = {"root": 1, "in_splits": shares, "out_splits": shares} if rank == 1 else {"root": 1}
        program.op(rank, "gather", shares[rank], sum(shares) * (rank == 1), **whole)
        program.op(rank, "scatter", sum(shares) * (rank == 1), shares[rank], **whole)
        # One at a time, each of these sends would wait for a receive that is queued behind the next rank's send.
        key = program.op(rank, "send", 1 << 20, peer=(rank + 1) % 3)
        program.op(rank, "recv", 1 << 20, peer=(rank - 1) % 3, key=key)
        program.op(rank, "send", 9, peer=rank, key=key)
        program.op(rank, "recv", 9, peer=rank, key=key)
        program.wait(rank, key)
        key = program.op(rank, "all_reduce", 100, is_async=True)
        program.wait(rank, program.op(rank, "all_reduce", 7, dtype="int32", is_async=True, key=key))
    for group in (0, gloo):
        program.wait(0, program.op(0, "send", 5, peer=2, group=group))
        program.wait(2, program.op(2, "recv", 5, peer=0, group=group))
    return program


@pytest.mark.parametrize("library", ["gloo", "streams", NCCL])
def test_every_op_moves_the_right_data(on_torch, library):
    program = every_op()
    result, stderr = on_torch(program, library, "--verify", "--repeat", 2)
    assert (result["status"], result["verified"], result["ops_skipped"]) == ("completed", True, 0)
    assert (result["ops_replayed"], result["waits_matched"]) == (2 * program.count("op"), 2 * program.count("wait"))
    assert (result["backend"], result["device"]) == ("torch", "cuda" if library == "nccl" else "cpu")
    assert stderr.count("a gather of uneven shares is replayed as an all_to_all") == 1
    assert ("avg is replayed as a sum and a division" in stderr) == (library != "nccl")


@pytest.mark.parametrize("library", ["gloo", NCCL])
def test_streams_and_threads_are_kept_apart_and_gaps_hold_up_their_stream(on_torch, tmp_path, library):
    program, saved = all_reduces(8), tmp_path / "run.msgpack"
    other = program.group([0, 1])
    program.everywhere("all_reduce", 8, group=other)
    # On one stream, or in one lane, the opposite orders would be a deadlock.
    for rank, groups in enumerate([(0, other), (other, 0)]):
        program.add("host_sync", rank=rank)
        for group in groups:
            program.op(rank, "all_reduce", 8, group=group, stream=1 + group)
        for group in groups:
            key = program.op(rank, "all_reduce", 8, group=group, is_async=True, thread=group)
            program.wait(rank, key, blocks=True, thread=group)
        for _ in range(4):
            program.add("compute", rank=rank, duration_ns=30 * MS, stream=1)
            program.wait(rank, program.op(rank, "all_reduce", 16, stream=1, is_async=True), stream=1)
    result, _ = on_torch(program, library, "-o", saved)
    assert (result["status"], result["torch_backend"]) == ("completed", library)
    done = [it["done_ns"] for it in records(saved, "done") if it["rank"] == 0 and it["key"][2] == 0]
    assert done[-1] - done[-4] > 80 * MS
    summary = show(saved)
    assert (summary["replay_backend"], [rank["waits"] for rank in summary["ranks"]]) == ("torch", [6, 6])


def graph_job():
    program = Program(2)
    for rank in program.ranks:
        program.wait(rank, program.op(rank, "all_reduce", 64, is_async=True))
        program.add("graph_capture", rank=rank, graph=1, stream=3)
        program.wait(rank, program.op(rank, "all_reduce", 64, is_async=True, graph=1, stream=3), graph=1, stream=3)
        for _ in range(5):
            program.add("compute", rank=rank, duration_ns=MS)
            program.add("graph_launch", rank=rank, graph=1)
    return program


@pytest.mark.parametrize("library", ["streams", NCCL])
def test_a_graph_is_captured_once_and_launched_each_time(on_torch, tmp_path, library):
    result, stderr = on_torch(graph_job(), library)
    assert (result["status"], result["ops_replayed"], "one by one" in stderr) == ("completed", 12, False)
    if library == "streams":
        asked = (tmp_path / "device.log").read_text().split()
        assert (asked.count("capture"), asked.count("replay")) == (2, 10)


@pytest.mark.parametrize("library", ["gloo", NCCL])
@pytest.mark.parametrize(("init", "status"), [("lazy", "hung"), ("eager", "completed")])
def test_a_batch_of_some_ranks_cannot_create_the_communicator(on_torch, library, init, status):
    program = Program(3)
    for rank in (0, 1):
        key = program.op(rank, "send", 8, peer=1 - rank)
        program.wait(rank, program.op(rank, "recv", 8, peer=1 - rank, key=key))
    result, _ = on_torch(program, library, "--init", init, "--hang-timeout", 3 if init == "lazy" else 60, status=None)
    assert (result["status"], [it["kind"] for it in result["findings"]]) == (status, ["lazy_init"] * (init == "lazy"))
    if (library, init) == ("nccl", "eager"):
        assert result["start_up"][0]["memory_bytes"] > 0


def test_serializing_groups_waits_for_one_before_the_next(on_torch):
    program = Program(2, backend="gloo")
    other = program.group([0, 1], backend="gloo")
    for rank, groups in enumerate([(0, other), (other, 0)]):
        for key in [program.op(rank, "all_reduce", 8, group=group, is_async=True) for group in groups]:
            program.wait(rank, key)
    result, _ = on_torch(program, "gloo", "--serialize-groups", "--hang-timeout", 2, status=3)
    assert [(it["ranks"], it["key"]) for it in result["stuck"]] == [([0], [1, False, 0]), ([1], [1, False, 1])]


@pytest.mark.parametrize("library", ["gloo", NCCL])
def test_wrong_data_is_traced_to_its_first_element(on_torch, library):
    result, _ = on_torch(all_reduces(8, CORRUPTS, CORRUPTS), library, "--verify", status=3)
    assert result["status"] == "wrong_data"
    assert result["error"] == "on rank 1, element 9000 of the output of all_reduce (2, false, 0) is wrong"


@pytest.mark.parametrize("library", ["gloo", "streams"])
def test_an_error_from_the_library_has_its_ops_key(on_torch, library):
    result, _ = on_torch(all_reduces(8, RAISES), library, status=1)
    assert result["status"] == "failed"
    assert result["error"] == "rank 1: all_reduce (2, false, 0): the link is down on port 3"


def test_a_library_that_ends_its_process_has_the_key_too(on_torch):
    program = Program(1, backend="gloo")
    for count in (8, KILLS):
        program.op(0, "all_reduce", count)
    result, _ = on_torch(program, "gloo", status=1)
    assert result["error"].startswith("rank 0: all_reduce (2, false, 0): its process ended (signal: 9")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_stuck_ranks_do_not_outlive_the_replay(scratch, tmp_path, signal_number):
    command = ["replay", all_reduces(NEVER_ENDS).save(tmp_path), "--torch-backend", "gloo"]
    with started(command, FAULTY | {"TMPDIR": scratch}) as running:
        running.until(lambda: has_issued("all_reduce", scratch))
        assert len(processes_using(scratch)) == 3
        running.process.send_signal(signal_number)
        assert running.process.wait(60) == (130 if signal_number == signal.SIGINT else -signal.SIGKILL)
        deadline = time.monotonic() + 60
        while processes_using(scratch) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert processes_using(scratch) == []


@pytest.fixture
def one_op(tmp_path):
    program = Program(1)
    program.op(0, "all_reduce", 8)
    return program.save(tmp_path)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--python", "no-such-python"], 1, "no-such-python cannot be run"),
        (["--python", "/bin/true"], 1, "/bin/true is not Python"),
        (["--torch-backend", "hccl"], 1, "needs torch_npu"),
        (["--torch-backend", "glue", "--device", "cpu"], 1, "has no glue for cpu; it has gloo"),
        (["--torch-backend", "cpu:gloo,cuda:nccl"], 2, "needed one library's name"),
        (["--device", "cuda:1"], 2, "with no index"),
        (["--share-gpu", "threads"], 1, "each rank is a process"),
    ],
)
def test_what_is_missing_is_explained(one_op, options, status, words):
    assert words in run(["replay", one_op, "--backend", "torch", *options], status=status).stderr


def test_a_python_needs_torch_and_borrows_commtrace(one_op, tmp_path):
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"])
    command = ["replay", one_op, "--torch-backend", "gloo", "--python", tmp_path / "bare"]
    assert "bare/bin/python3 has no torch" in run(command, status=1).stderr

    packages = run([sys.executable, "-c", "import importlib.util as u; print(u.find_spec('torch').origin)"]).stdout
    (site,) = tmp_path.glob("bare/lib/*/site-packages")
    for package in Path(packages.strip()).parents[1].iterdir():
        if not package.name.startswith("commtrace"):
            (site / package.name).symlink_to(package)
    (tmp_path / "torch.py").write_text("raise SystemExit('the current folder is no place for modules')")
    assert "with gloo: 1 rank" in run(command, cwd=tmp_path).stdout

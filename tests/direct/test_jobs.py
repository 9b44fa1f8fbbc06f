"""Whole jobs that call NCCL directly: on a GPU, and elsewhere with a stand-in for NCCL that drives the plugin."""

import importlib.util
import os
from collections import Counter
from pathlib import Path

import pytest

import commtrace
from diagnoses import check, forked, verdicts
from programs import records, replay, show
from support import run
from traces import open_calls, site_of

STEPS, LAUNCHES = 3, 2
PROGRAM = Path(__file__).with_name("program.cc")
WHERE = ["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)]


def record(trace, command, env, *options, status=0):
    return run(["commtrace", "record", "--nccl-direct", "-o", trace, *options, "--", *command], env, status=status)


def record_mixed(where, stand_ins, trace, *skipper):
    if where == "gpu":
        hang = ["--hang-timeout", 15] if skipper else []
        record(trace, forked("direct.py", "nccl", *skipper), {}, *hang, status=3 if skipper else 0)
    else:
        record(trace, forked("direct.py", "gloo", *skipper), {"STAND_IN_NCCL": stand_ins / "libnccl.so.2"})


def record_program(where, stand_ins, trace, *skipper, debug="-g"):
    """The program is linked with the stand-ins. On a GPU it finds the real libraries instead."""
    program = trace.with_name("program")
    libraries = [f"-L{stand_ins}", "-Wl,--no-as-needed", "-l:libnccl.so.2", "-l:libcuda.so.1"]
    run(["c++", debug, PROGRAM, "-o", program, *libraries])
    if where == "gpu":
        package, *_ = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
        env = {"LD_LIBRARY_PATH": f"{package}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"}
        record(trace, [program, *skipper], env, "--hang-timeout", 15, status=None if skipper else 0)
    else:
        record(trace, [program, *skipper], {"LD_LIBRARY_PATH": stand_ins})


def forms(trace, rank, *, direct):
    """How often the rank issued each op outside a graph: its group's members, kind, dtype, counts, and root or peer."""
    ops = [op for op in rank.ops if op.graph is None and (trace.groups[op.key.pg_id].comm_id is not None) == direct]
    groups = [trace.groups[op.key.pg_id] for op in ops]
    return Counter(
        (group.ranks, op.kind, op.dtype, op.in_count, op.out_count, op.peer if op.key.is_p2p else op.root)
        for op, group in zip(ops, groups, strict=True)
    )


def shared_forms(rank):
    """What both jobs call directly in each step."""
    everyone, pair = (0, 1, 2, 3), (rank % 2 + 2, rank % 2)
    return [
        (pair, "broadcast", "bfloat16", 64, 64, pair[0]),
        (everyone, "all_gather", "uint8", 100, 400, None),
        (everyone, "send", "float32", 32, 0, (rank + 1) % 4),
        (everyone, "recv", "float32", 0, 32, (rank - 1) % 4),
        (everyone, "all_reduce", "float32", 1024, 1024, None),
    ]


def assert_replays(path, where):
    ops = sum(sum(rank["ops"].values()) for rank in show(path)["ranks"])
    report = replay(path, "nccl" if where == "gpu" else "cpu", "--verify", "--pace", "none")
    assert (report["status"], report["ops_replayed"], report["ops_skipped"]) == ("completed", ops, 0)


@pytest.mark.parametrize("where", WHERE)
def test_a_job_that_mixes_torch_with_ctypes_is_recorded_exactly_and_replays(where, stand_ins, tmp_path):
    record_mixed(where, stand_ins, path := tmp_path / "trace.msgpack")
    trace = commtrace.load(path)
    assert trace.warnings == []
    direct = sorted(group.ranks for group in trace.groups.values() if group.comm_id)
    assert direct == [(0, 1, 2, 3), (2, 0), (3, 1)], "torch's own communicators are no groups of their own"
    for rank in trace.ranks:
        pair, other = (rank.rank % 2 + 2, rank.rank % 2), rank.rank ^ 2
        message = ("send", "int64", 16, 0) if rank.rank < 2 else ("recv", "int64", 0, 16)
        own = [(pair, *message, other), ((0, 1, 2, 3), "reduce_scatter", "float32", 40, 10, None)]
        assert forms(trace, rank, direct=True) == dict.fromkeys(shared_forms(rank.rank) + own, STEPS)
        through_torch = Counter(form[1] for form in forms(trace, rank, direct=False).elements())
        assert through_torch == {"all_reduce": STEPS, "all_gather": STEPS, "broadcast": 2, "barrier": 1}
        batches = Counter(op.kind for op in rank.ops if op.member is not None and op.graph is None)
        assert batches == dict.fromkeys(["all_gather", "reduce_scatter", "send", "recv"], STEPS)
        last = [op for op in rank.ops if op.kind == "all_reduce" and op.in_count == 1024][-1]
        assert (last.site, last.reduce_op) == (site_of("pynccl.py", "error = getattr"), "unknown")
        assert site_of("direct.py", "# the last call") in [f"{Path(it.file).name}:{it.line}" for it in last.stack]
        assert (rank.end.state, open_calls(rank)) == ("finished", [])
        if where == "gpu":
            assert_seen_on_the_gpu(trace, rank)
    assert [found for found in verdicts(path) if found[1] == "error"] == []
    assert_replays(path, where)


def assert_seen_on_the_gpu(trace, rank):
    on_gpu = [op for op in rank.ops if trace.groups[op.key.pg_id].backend == "nccl" and op.graph is None]
    assert all(op.ready_ns <= op.done_ns for op in on_gpu)
    tuned = {tuple(it["key"]) for it in rank.events("done") if it.get("algorithm") and it.get("protocol")}
    assert tuned == {op.key for op in on_gpu if not op.key.is_p2p}
    captured = [(op.kind, op.peer) for op in rank.ops if op.graph is not None]
    assert captured == [("all_reduce", None), ("send", (rank.rank + 1) % 4), ("recv", (rank.rank - 1) % 4)]
    assert len(rank.events("graph_launch")) == LAUNCHES


@pytest.mark.parametrize("where", WHERE)
def test_a_rank_that_skips_a_direct_call_is_named(where, stand_ins, tmp_path):
    record_mixed(where, stand_ins, path := tmp_path / "trace.msgpack", 2)
    first = check(path)["findings"][0]
    assert (first["severity"], first["culprits"]) == ("error", [2])
    # Where the ranks really hang, the barrier that rank 2 has gone on to may as well be one too many.
    assert first["kind"] in ["missing_op", *["extra_op"] * (where == "gpu")]
    assert "all_reduce(1024 float32) on group 2 (direct)" in " ".join([first["message"], *first["details"]])


@pytest.mark.parametrize("where", WHERE)
def test_a_program_without_python_is_recorded_exactly_and_replays(where, stand_ins, tmp_path):
    record_program(where, stand_ins, path := tmp_path / "trace.msgpack")
    trace = commtrace.load(path)
    assert (trace.warnings, len(trace.ranks)) == ([], 4)
    (line,) = [at for at, text in enumerate(PROGRAM.read_text().splitlines(), 1) if "OK(ncclAllReduce" in text]
    for rank in trace.ranks:
        assert forms(trace, rank, direct=True) == dict.fromkeys(shared_forms(rank.rank), STEPS)
        assert all(op.ready_ns <= op.done_ns and op.stream == 1 and op.thread == 0 for op in rank.ops)
        assert sum("algorithm" in done and "protocol" in done for done in rank.events("done")) == 3 * STEPS
        assert (rank.ops[-1].site, rank.end.state, open_calls(rank)) == (f"program.cc:{line}", "finished", [])
        assert rank.events("process")[0]["versions"]["nccl"].startswith("2.")
    assert [found for found in verdicts(path) if found[1] == "error"] == []
    assert_replays(path, where)


@pytest.mark.parametrize("where", WHERE)
def test_a_program_that_skips_a_call_is_named_without_debug_information(where, stand_ins, tmp_path):
    record_program(where, stand_ins, path := tmp_path / "trace.msgpack", 1, debug="-g0")
    first = check(path)["findings"][0]
    assert (first["kind"], first["culprits"]) == ("missing_op", [1])
    assert first["site"].startswith("program+0x")


def test_direct_calls_survive_the_text_form_and_rescaling(stand_ins, tmp_path):
    record_program("stand-in", stand_ins, path := tmp_path / "trace.msgpack")
    run(["commtrace", "export", path, "--format", "jsonl", "-o", text := tmp_path / "trace.jsonl"])
    assert records(text) == records(path)
    report = replay(text, "cpu", "--verify", "--ranks", 8)
    assert (report["status"], report["ops_replayed"]) == ("completed", 8 * 5 * STEPS)

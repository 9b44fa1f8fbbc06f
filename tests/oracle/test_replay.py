"""`replay` asks of NCCL what torch's own backend did. Both run on the stand-in, which logs their calls."""

import json
from importlib.metadata import version

import pytest

import stand_in
from diagnoses import verdicts
from oracle.comparison import differences, lines
from programs import records
from support import has_torch, run

HAS_NCCL2 = has_torch() and tuple(map(int, version("torch").split(".")[:2])) >= (2, 15)
ON_NCCL2 = pytest.mark.skipif(not HAS_NCCL2, reason="needs torch 2.15 or later")
SMALL = ["--steps", 3, "--width", 16]
WAYS = {
    "lazy": ["--backend", "nccl"],
    "eager": ["--backend", "nccl", "--eager"],
    "nccl-lazy": ["--backend", "nccl-lazy"],
    "nccl-lazy eager": ["--backend", "nccl-lazy", "--eager"],
    "lazy_init": ["--backend", "nccl", "--lazy-init"],
}
WORKLOADS = ["ddp", "fsdp", "tensor_parallel", "pipeline", "same_seq"]
CASES = [
    *[(workload, way) for workload in WORKLOADS for way in ("lazy", "eager")],
    *[pytest.param(workload, way, marks=ON_NCCL2) for workload in WORKLOADS[2:] for way in list(WAYS)[2:]],
]


def replay(trace, log):
    env = stand_in.with_data() | {"STAND_IN_GPUS": "abcd", "STAND_IN_LOG": log}
    run(["replay", trace, "--backend", "nccl", "--pace", "none", "--hang-timeout", 20], env)
    return log


def assert_replays_alike(trace, job_log):
    assert {line.split(":")[0] for line in lines(job_log)} == set("0123")
    difference = differences(job_log, replay(trace, trace.with_name("replay.log")))
    assert not difference, difference
    # Four ranks share this machine's cores, so one of them may really be late.
    assert [found for found in verdicts(trace) if found[:2] != ("straggler", "warning")] == []


@pytest.mark.parametrize(("workload", "way"), CASES)
def test_a_replay_makes_the_calls_that_torch_made(record, workload, way):
    assert_replays_alike(*record("workloads.py", workload, *WAYS[way], *SMALL))


@pytest.mark.parametrize("form", ["reductions", "copies", "lists", "rooted", "all_to_all", "batches"])
def test_each_op_becomes_the_same_calls(record, form):
    assert_replays_alike(*record("nccl_forms.py", form))


@pytest.mark.parametrize("way", ["lazy", "eager"])
@pytest.mark.parametrize("form", ["subgroups", "tuned"])
def test_each_group_is_created_in_the_same_way(record, form, way):
    assert_replays_alike(*record("nccl_forms.py", form, *WAYS[way]))


def test_a_large_world_is_created_from_several_ids(record):
    trace, log = record("nccl_forms.py", "copies", TORCH_NCCL_RANKS_PER_ROOT=2)
    assert lines(log)[0] == "0: ncclCommInitRankScalable(ids 2) gives 0,1,2,3#1"
    assert_replays_alike(trace, log)


def test_communicators_that_do_not_block_get_the_same_calls(record):
    env = {"TORCH_NCCL_USE_COMM_NONBLOCKING": 1, "STAND_IN_IN_PROGRESS_MS": 20}
    trace, log = record("nccl_forms.py", "subgroups", "--eager", **env)
    assert "blocking 0" in lines(log)[0]
    # A replay's communicators always block, so that its host's time in each call is NCCL's.
    log.write_text(log.read_text().replace('"blocking":0', '"blocking":1'))
    assert_replays_alike(trace, log)


def test_the_trace_has_the_version_of_the_nccl_that_was_loaded(record):
    trace, _ = record("nccl_forms.py", "copies", STAND_IN_NCCL_VERSION=29907)
    assert {process["versions"]["nccl"] for process in records(trace, "process")} == {"2.99.7"}


def change_first(kind, **fields):
    def change(entries):
        for rank in range(4):
            next(it for it in entries if (it.get("kind"), it.get("rank")) == (kind, rank)).update(fields)

    return change


def change_groups(**fields):
    return lambda entries: [it.update(fields) for it in entries if it["event"] == "group"]


def test_the_comparison_sees_a_replay_that_differs(record, tmp_path):
    trace, log = record("workloads.py", "same_seq", *WAYS["eager"], *SMALL)
    changes = {
        "+0: ncclAllReduce(999 float32 sum)": change_first("all_reduce", in_count=999, out_count=999),
        "+0: ncclAllReduce(1000 int32 sum)": change_first("all_reduce", dtype="int32"),
        "+0: ncclAllReduce(1000 float32 max)": change_first("all_reduce", reduce_op="max"),
        "+0: ncclSend(10 float32 peer 1) on 0,1,2,3#1, stream 1": change_first("all_reduce", **{"async": False}),
        "-0: ncclCommSplit(parent 0,1,2,3#1)": change_groups(parent=None),
        "+0: ncclCommInitRank(ids 1) gives 0,1#1": change_groups(pairs=True),
    }
    for number, (expected, change) in enumerate(changes.items()):
        change(entries := records(trace))
        (changed := tmp_path / f"{number}.jsonl").write_text("\n".join(map(json.dumps, entries)))
        assert expected in differences(log, replay(changed, changed.with_suffix(".log")))

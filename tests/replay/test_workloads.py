"""Real jobs, recorded by `commtrace record` and replayed with their data checked."""

import json

import pytest

from programs import replay, show
from support import WORKLOADS, run, torchrun

STEPS = 5
GPU = pytest.mark.gpu
CASES = [
    *[pytest.param(name, 4, "gloo", "cpu") for name in WORKLOADS],
    *[pytest.param(name, 4, "nccl", "nccl", marks=GPU) for name in WORKLOADS],
    pytest.param("fsdp", 8, "nccl", "nccl", marks=GPU),
    pytest.param("pipeline", 4, "gloo", "nccl", marks=GPU),
]


@pytest.mark.parametrize(("name", "ranks", "recorded_on", "backend"), CASES)
def test_a_workload_replays_whole(tmp_path, name, ranks, recorded_on, backend):
    trace, saved = tmp_path / "trace.msgpack", tmp_path / "run.msgpack"
    job = torchrun("workloads.py", name, "--backend", recorded_on, "--steps", STEPS, "--width", 64, ranks=ranks)
    printed = run(["commtrace", "record", "-o", trace, "--label", "job=a,b", "--", *job]).stdout
    assert json.loads(printed.splitlines()[-1])["workload"] == name
    assert list(tmp_path.iterdir()) == [trace]
    recorded = show(trace)
    assert (recorded["world_size"], recorded["steps"], recorded["labels"]) == (ranks, STEPS, {"job": "a,b"})
    assert all(rank["ops"] and rank["unmatched_waits"] == 0 for rank in recorded["ranks"])

    result = replay(trace, backend, "--ranks", ranks, "--verify", "-o", saved)
    assert (result["status"], result["verified"], result["ops_skipped"]) == ("completed", True, 0)
    assert result["ops_replayed"] == sum(sum(rank["ops"].values()) for rank in recorded["ranks"])
    assert result["waits_matched"] == sum(rank["waits"] for rank in recorded["ranks"])
    for before, after in zip(recorded["ranks"], show(saved)["ranks"], strict=True):
        assert (after["ops"], after["input_bytes"]) == (before["ops"], before["input_bytes"])

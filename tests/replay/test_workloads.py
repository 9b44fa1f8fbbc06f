"""Real jobs, recorded by `commtrace record` and replayed with their data checked."""

import functools
import json

import pytest

from diagnoses import forked
from meshes import calls, rescaled
from programs import records, replay, show
from support import WORKLOADS, run, torchrun, warm_workers

STEPS = 5
GPU = pytest.mark.gpu
CASES = [
    *[pytest.param(name, 4, "gloo", backend) for name in WORKLOADS for backend in ("cpu", "torch")],
    *[pytest.param(name, 4, "nccl", backend, marks=GPU) for name in WORKLOADS for backend in ("nccl", "torch")],
    pytest.param("fsdp", 8, "nccl", "nccl", marks=GPU),
    pytest.param("pipeline", 4, "gloo", "nccl", marks=GPU),
]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Gives the trace of a workload, which is recorded once."""

    @functools.cache
    def record(name, ranks, backend):
        trace = tmp_path_factory.mktemp(name) / "trace.msgpack"
        job = ["workloads.py", name, "--backend", backend, "--steps", STEPS, "--width", 64]
        # Only in a new process is torch._dynamo imported after the recorder's patches.
        launch = torchrun(*job, ranks=ranks, cold=name == "compiled")
        if backend == "gloo" and ranks != 4:
            launch = forked(*job, ranks=ranks)
        printed = run(["commtrace", "record", "-o", trace, "--label", "job=a,b", "--", *launch]).stdout
        assert json.loads(printed.splitlines()[-1])["workload"] == name
        assert list(trace.parent.iterdir()) == [trace]
        return trace

    return record


@pytest.mark.parametrize(("name", "ranks", "recorded_on", "backend"), CASES)
def test_a_workload_replays_whole(tmp_path, recording, name, ranks, recorded_on, backend):
    trace, saved = recording(name, ranks, recorded_on), tmp_path / "run.msgpack"
    recorded = show(trace)
    assert (recorded["world_size"], recorded["steps"], recorded["labels"]) == (ranks, STEPS, {"job": "a,b"})
    assert all(rank["ops"] and rank["unmatched_waits"] == 0 for rank in recorded["ranks"])

    library = ["--torch-backend", recorded_on, *warm_workers()] if backend == "torch" else []
    result = replay(trace, backend, *library, "--ranks", ranks, "--verify", "-o", saved)
    assert (result["status"], result["verified"], result["ops_skipped"]) == ("completed", True, 0)
    assert result["ops_replayed"] == sum(sum(rank["ops"].values()) for rank in recorded["ranks"])
    assert result["waits_matched"] == sum(rank["waits"] for rank in recorded["ranks"])
    for before, after in zip(recorded["ranks"], show(saved)["ranks"], strict=True):
        assert (after["ops"], after["input_bytes"]) == (before["ops"], before["input_bytes"])


@pytest.mark.parametrize(("name", "sizes"), [("ddp", (2, 4)), ("fsdp", (2, 4)), ("tensor_parallel", (4, 8))])
def test_a_rescaled_recording_equals_one_at_that_size(recording, name, sizes):
    for before, after in (sizes, sizes[::-1]):
        assumed, saved = rescaled(recording(name, before, "gloo"), "--ranks", after)
        assert "is data-parallel" in assumed
        assert calls(saved) == calls(recording(name, after, "gloo"))


def one_rank_of(trace, rank, folder):
    lines = [line for line in records(trace) if line.get("rank", rank) == rank]
    (path := folder / "one.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize("name", ["ddp", "fsdp", "tensor_parallel", "decode"])
def test_one_rank_stands_for_all(tmp_path, recording, name):
    trace = recording(name, 4, "gloo")
    assert calls(rescaled(one_rank_of(trace, 3, tmp_path))[1]) == calls(trace)


def test_a_pipelines_middle_stage_does_not(tmp_path, recording):
    trace = one_rank_of(recording("pipeline", 4, "gloo"), 1, tmp_path)
    assert "pipeline's stages" in run(["replay", trace], status=1).stderr


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_replays_with_more_ranks_and_smaller_messages(recording, name):
    trace = recording(name, 4, "gloo")
    _, saved = rescaled(trace, "--ranks", 12, "--scale-sizes", 0.3)
    assert [rank["ops"] for rank in show(saved)["ranks"]] == [rank["ops"] for rank in show(trace)["ranks"]] * 3

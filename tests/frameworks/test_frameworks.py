"""Other people's training code on two ranks: recorded by each hook, checked and replayed."""

import functools
import importlib.util
import json
import sys
from collections import Counter

import pytest

import commtrace
from diagnoses import verdicts
from programs import replay, show
from support import JOBS, run, torchrun
from traces import assert_sound

STEPS = 4
# Each job's slowest import, which is made once where its ranks are forked.
MODULES = {
    "hugging_face": "transformers.trainer",
    "lightning": "pytorch_lightning",
    "fsdp1": "torch._dynamo",
    "inductor": "torch._inductor.compile_fx",
    "checkpoint": "torch._dynamo",
}
KINDS = {
    "c10d::_allgather_base_": "all_gather",
    "c10d::_reduce_scatter_base_": "reduce_scatter",
    "c10d::allgather_": "all_gather",
    "c10d::allgather_into_tensor_coalesced_": "all_gather",
    "c10d::allreduce_": "all_reduce",
    "c10d::barrier": "barrier",
    "c10d::broadcast_": "broadcast",
    "c10d::gather_": "gather",
    "c10d::scatter_": "scatter",
}

pytestmark = [
    pytest.mark.long,
    pytest.mark.parametrize("hook", ["native", "portable"]),
    pytest.mark.parametrize("name", MODULES),
    pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]),
]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Gives the folder of a job's one run under a hook, or else under torch's profiler."""
    caches = tmp_path_factory.mktemp("caches")

    @functools.cache
    def run_once(name, backend, hook=None):
        if not importlib.util.find_spec(package := MODULES[name].partition(".")[0]):
            pytest.skip(f"needs {package}, of the dependency group `frameworks`")
        folder = tmp_path_factory.mktemp(name)
        job = ["libraries.py", name, backend, folder, *([] if hook else ["--profile"])]
        forked = [sys.executable, "-c", f"import {MODULES[name]}, forked; forked.main()", 2, *job]
        needs_torchrun = backend == "nccl" or (hook == "native" and package != "torch")
        launch = torchrun(*job, ranks=2) if needs_torchrun else forked
        record = ["commtrace", "record", "-o", folder / "trace.msgpack", "--hook", hook, "--"] if hook else []
        env = {"TORCHINDUCTOR_CACHE_DIR": caches, "HF_HOME": caches, "TORCHINDUCTOR_COMPILE_THREADS": 2}
        assert "commtrace: " not in run([*record, *launch], env, cwd=JOBS, timeout=900).stderr
        return folder

    return run_once


def test_every_call_is_recorded_and_no_result_changes(ran, backend, name, hook):
    folders = ran(name, backend, hook), ran(name, backend)
    trace = commtrace.load(folders[0] / "trace.msgpack")
    assert trace.world_size == 2
    for rank in trace.ranks:
        recorded, plain = (json.loads((folder / f"rank{rank.rank}.json").read_text()) for folder in folders)
        assert recorded["digest"] == plain["digest"]
        profiled = Counter(KINDS.get(call, call) for call in Counter(plain["calls"]).elements())
        assert Counter(op.kind for op in rank.ops if not op.same_call) == profiled
        assert profiled.total() >= STEPS
    assert_sound(trace, hook)


def test_the_trace_is_healthy_and_replays_whole(ran, backend, name, hook):
    trace = ran(name, backend, hook) / "trace.msgpack"
    recorded = show(trace)
    assert (verdicts(trace), recorded["steps"]) == ([], STEPS)
    result = replay(trace, "cpu" if backend == "gloo" else "nccl", "--verify")
    assert (result["status"], result["verified"], result["ops_skipped"]) == ("completed", True, 0)
    assert result["ops_replayed"] == sum(sum(rank["ops"].values()) for rank in recorded["ranks"])
    assert result["waits_matched"] == sum(rank["waits"] for rank in recorded["ranks"])

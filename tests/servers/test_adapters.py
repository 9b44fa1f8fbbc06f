"""Adapters fit the libraries' source, fail alone, and never harm the job."""

import json
import sys
import textwrap

import pytest

import commtrace
from serving import PACKAGES, notes, search_path
from support import JOBS, run

START = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
UCCL = """
import torch

class EventOverlap:
    event = "an event"
    def current_stream_wait(self): pass
    def __enter__(self): return self
    def __exit__(self, exc_type, exc_val, exc_tb): pass

class Buffer:
    def __init__(self, group): self.group = group
    def dispatch(self, x, handle=None, topk_idx=None, async_finish=False): return x, EventOverlap()
    def combine(self, renamed, handle, async_finish=False): return renamed, EventOverlap()
    def low_latency_combine(self, x, topk_idx, async_finish=False, return_recv_hook=False):
        return x, EventOverlap(), lambda: "received"
    def low_latency_dispatch(self, x, topk_idx, use_fp8=True, async_finish=False, return_recv_hook=False):
        raise KeyError(x)
"""
QUICK = "vllm.distributed.device_communicators.quick_all_reduce"
QUICK_SOURCE = "class QuickAllReduce:\n    def quick_all_reduce(self, inp): return inp * 2"


def record(folder, modules, job, hook="native"):
    for module, source in modules.items():
        path = folder / f"{module.replace('.', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    (folder / "job.py").write_text(textwrap.dedent(job).replace("START", START) + "\ndist.destroy_process_group()")
    run([sys.executable, folder / "job.py"], {"COMMTRACE_DIR": folder / "shards", "COMMTRACE_HOOK": hook})
    return commtrace.load(folder / "shards")


def test_every_adapter_fits_the_signatures_in_the_libraries_source():
    found = json.loads(run([sys.executable, JOBS / "serving/signatures.py", PACKAGES], search_path()).stdout)
    # UCCL-EP and DeepEP 1 have the one, and torch the other.
    assert found["absent"] == ["deep_ep.buffer", "torch.distributed._symmetric_memory"]
    assert (found["failed"], found["wrapped_nothing"]) == ([], [])
    assert found["fitted"] > 80


@pytest.mark.parametrize("hook", ["native", "portable"])
def test_one_that_does_not_fit_fails_alone_and_the_job_sees_no_change(tmp_path, hook):
    job = """
        from deep_ep.buffer import Buffer  # it is the first to import torch
        START
        buffer, x, experts = Buffer(dist.group.WORLD), torch.ones(2, 4), torch.ones(2, 3)
        assert buffer.dispatch(x)[0] is x and buffer.combine(x, None)[0] is x
        assert buffer.low_latency_combine(x, experts, return_recv_hook=True)[2]() == "received"
        assert buffer.dispatch("no tensor")[0] == "no tensor"
        try:
            buffer.low_latency_dispatch(x, experts)
        except KeyError as error:
            assert error.args[0] is x
        """
    trace = record(tmp_path, {"deep_ep.buffer": UCCL}, job, hook)
    (rank,) = trace.ranks
    names = ["dispatch", "low_latency_combine", "low_latency_dispatch"]
    assert [(op.name, op.in_count) for op in rank.ops] == [
        *zip([f"deep_ep::{it}" for it in names], (8, 24, 24), strict=True)
    ]
    assert [wait.key for wait in rank.waits] == [rank.ops[1].key]
    assert [record.get("failed", False) for record in rank.events("return")].count(True) == 1
    assert sorted(
        note.removeprefix("a patch of the recorder's failed, so ").split(" (")[0] for note in notes(trace)
    ) == [
        "deep_ep::combine is not recorded",
        "some calls of deep_ep::dispatch are missing",
    ]


def test_a_kernel_that_the_compiler_traces_breaks_no_graph_and_gets_a_note(tmp_path):
    job = f"""
        START
        from {QUICK} import QuickAllReduce
        quick = QuickAllReduce()
        quick.group = dist.group.WORLD
        compiled = torch.compile(lambda x: quick.quick_all_reduce(x) + 1, fullgraph=True, backend="eager")
        assert compiled(torch.ones(2)).tolist() == [3, 3]
        quick.quick_all_reduce(torch.ones(5))
        with torch._subclasses.FakeTensorMode():
            quick.quick_all_reduce(torch.ones(5))
        """
    trace = record(tmp_path, {QUICK: QUICK_SOURCE}, job)
    assert [op.in_count for op in trace.ranks[0].ops] == [5]
    (note,) = notes(trace)
    assert note.startswith(f"torch.compile traced {QUICK}.QuickAllReduce.quick_all_reduce")


def test_kernels_without_an_adapter_get_a_note_once_they_are_used(tmp_path):
    modules = {
        "flashinfer.comm.dcp_alltoall": "def decode_cp_a2a_alltoall(): return 1",
        "flashinfer.comm.mixed_comm": "def run_mixed_comm(): pass",
        "flashinfer.comm.mnnvl": "class SymmDeviceMemory:\n def __init__(self): pass\n"
        "class McastGPUBuffer:\n def __init__(self): SymmDeviceMemory()",
        "vllm.models.new": "from flashinfer.comm.mnnvl import McastGPUBuffer\nMcastGPUBuffer()",
    }
    job = """
        START
        import flashinfer.comm.mixed_comm, vllm.models.new
        from flashinfer.comm.dcp_alltoall import decode_cp_a2a_alltoall
        assert decode_cp_a2a_alltoall() == 1
        """
    assert notes(record(tmp_path, modules, job)) == {
        "the job called flashinfer.comm.dcp_alltoall.decode_cp_a2a_alltoall, whose traffic is not in the trace",
        "vllm.models.new shares memory among ranks for kernels of its own, whose traffic may not be in the trace",
    }

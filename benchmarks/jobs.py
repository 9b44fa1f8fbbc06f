"""Runs the jobs of tests/jobs/workloads.py, and one more, in ranks forked from a process that has torch loaded."""

import contextlib
import io
import json
import os
import socket
import sys
from collections.abc import Mapping
from multiprocessing.queues import SimpleQueue
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a process that has opened CUDA cannot fork ranks

import torch
import torch._dynamo  # optimizers, FSDP2 and pipelining import these, which would cost each rank seconds
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.multiprocessing

import commtrace

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "jobs"))
import workloads


def overlapped(job: workloads.Job) -> workloads.Step:
    """DDP with so large a batch that compute takes most of the step, and the backward pass hides most buckets."""
    model = torch.nn.parallel.DistributedDataParallel(job.mlp(), bucket_cap_mb=2)
    return workloads.trainer(model, torch.randn(40 * job.width, job.width, device=job.device))


def run_job(name: str, options: list[str], ranks: int, settings: Mapping[str, str], shards: Path | None) -> float:
    """The job's own median step time in ms. It is recorded if there is a folder for the shards."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), **settings}
    printed = torch.multiprocessing.get_context("fork").SimpleQueue()
    arguments = ([name, *options], environment, shards, printed)
    torch.multiprocessing.start_processes(_run_rank, arguments, ranks, start_method="fork")
    return float(json.loads(printed.get())["step_ms"])


def _run_rank(
    rank: int, argv: list[str], environment: Mapping[str, str], shards: Path | None, printed: "SimpleQueue[str]"
) -> None:
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    sys.argv[1:] = argv
    workloads.WORKLOADS["overlapped"] = overlapped
    recording = commtrace.record(shards) if shards else contextlib.nullcontext()
    with recording, contextlib.redirect_stdout(io.StringIO()) as output:
        workloads.main()
    if rank == 0:
        printed.put(output.getvalue())

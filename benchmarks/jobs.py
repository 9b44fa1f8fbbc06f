"""Runs the jobs of tests/jobs/workloads.py, and a few more, in ranks forked from a process that has torch loaded."""

import contextlib
import io
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import TypeVar

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a process that has opened CUDA cannot fork ranks

import torch
import torch._dynamo  # optimizers, FSDP2 and pipelining import these, which would cost each rank seconds
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.multiprocessing

import commtrace

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "jobs"))
import models

import workloads
from ports import reserve_port

T = TypeVar("T")


def overlapped(job: workloads.Job) -> workloads.Step:
    """DDP with so large a batch that compute takes most of the step, and the backward pass hides most buckets."""
    model = torch.nn.parallel.DistributedDataParallel(job.mlp(), bucket_cap_mb=2)
    return workloads.trainer(model, torch.randn(40 * job.width, job.width, device=job.device))


def sleeper(job: workloads.Job, seconds: float = 0.02) -> workloads.Step:
    """Sleeps, and then sums a few numbers."""
    numbers = torch.zeros(256, device=job.device)

    def step() -> torch.Tensor:
        time.sleep(seconds)
        torch.distributed.all_reduce(numbers)
        return numbers[0]

    return step


def straggler(job: workloads.Job) -> workloads.Step:
    """The same, with rank 1 three times as slow."""
    return sleeper(job, 0.06 if job.rank == 1 else 0.02)


workloads.WORKLOADS.update({job.__name__: job for job in (overlapped, sleeper, straggler)}, **models.MODELS)


def schedule_for_gloo() -> None:
    """With few cores, gloo's polling thread preempts the one that holds its lock, and spins for a whole tick."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def fork_ranks(body: Callable[[], T], ranks: int, backend: str, settings: Mapping[str, str] | None = None) -> T:
    """Run `body` in each rank of a job, with a launcher's variables set. Returns what rank 0's gives."""
    port = reserve_port()
    launch = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    results: SimpleQueue[T] = torch.multiprocessing.get_context("fork").SimpleQueue()

    def run_rank(rank: int) -> None:
        os.environ.update({**launch, **(settings or {})}, RANK=str(rank), LOCAL_RANK=str(rank))
        if backend == "gloo":
            schedule_for_gloo()
        result = body()
        if rank == 0:
            results.put(result)

    torch.multiprocessing.start_processes(run_rank, (), ranks, start_method="fork")
    return results.get()


def run_job(name: str, options: list[str], ranks: int, settings: Mapping[str, str], shards: Path | None) -> float:
    """The job's own median step time in ms. It is recorded if there is a folder for the shards."""

    def run_rank() -> str:
        sys.argv[1:] = [name, *options]
        recording = commtrace.record(shards) if shards else contextlib.nullcontext()
        with recording, contextlib.redirect_stdout(io.StringIO()) as output:
            workloads.main()
        return output.getvalue()

    return float(json.loads(fork_ranks(run_rank, ranks, "gloo" if "gloo" in options else "nccl", settings))["step_ms"])

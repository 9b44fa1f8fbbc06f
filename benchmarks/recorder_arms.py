"""Times some work under each recorder, in processes that take turns on one core.

Flight Recorder is on or off for a process's whole life, so no process can be its own baseline. Each arm therefore has
several, which also shows how much two processes differ by chance.
"""

import contextlib
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ExecutionTraceObserver

import commtrace
import jobs

BASELINE, FLIGHT_RECORDER, OBSERVER = "unrecorded", "Flight Recorder", "ExecutionTraceObserver"
DEFAULT, UNTIMED, TIMED = "commtrace", "commtrace, `--timing off`", "commtrace, `--timing on`"
PORTABLE, EARLY = "commtrace, `--hook portable`", "commtrace, before its `--steps`"
OURS: dict[str, dict[str, Any]] = {
    DEFAULT: {"hook": "native"},
    UNTIMED: {"hook": "native", "timing": "off"},
    TIMED: {"hook": "native", "timing": "on"},
    PORTABLE: {"hook": "portable"},
    EARLY: {"hook": "native", "steps": "1.."},
}
# Long enough for the threads that follow each op up, torch's and ours, to run meanwhile.
BURST = 1000
DECODE_STEPS = 16


@dataclass(frozen=True)
class Timing:
    microseconds: float
    """The mean of its processes' mean bursts."""
    error: float
    """The standard error of that."""


def join_alone(backend: str) -> torch.Tensor:
    """Become the only rank of a job, and return a tensor to sum. The `null` backend is C++ that does nothing."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if backend == "null":
        fake: Any = torch._C._distributed_c10d.FakeProcessGroup
        dist.Backend.register_backend(
            "null", lambda _, rank, size, __: fake._create_internal(rank, size), devices="cpu"
        )
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return torch.ones(1, device="cuda" if backend == "nccl" else "cpu")


Burst = Callable[[], float]


def small_ops(tensor: torch.Tensor) -> Burst:
    """Microseconds for a one-element async all-reduce and its wait."""

    def burst() -> float:
        began = time.perf_counter_ns()
        for _ in range(BURST):
            dist.all_reduce(tensor, async_op=True).wait()
        elapsed = time.perf_counter_ns() - began
        tensor.item()
        return elapsed / BURST / 1000

    return burst


def decode_steps(tensor: torch.Tensor) -> Burst:
    """Microseconds for an eager decode step. The first of a burst, which follows another process's, is left out."""
    step = jobs.models.eager_decode(jobs.workloads.Job(0, 1, tensor.device, 1024))

    def burst() -> float:
        step().item()
        began = time.perf_counter_ns()
        for _ in range(DECODE_STEPS):
            step().item()
        return (time.perf_counter_ns() - began) / DECODE_STEPS / 1000

    return burst


@dataclass(frozen=True)
class Load:
    work: Callable[[torch.Tensor], Burst]
    warm_up_bursts: int
    """The first ops of a recording are all timed."""


@contextlib.contextmanager
def _recorded(arm: str, folder: Path) -> Iterator[None]:
    """Turn an arm's recorder on, and afterwards make sure that it saw the ops."""
    if arm == OBSERVER:
        observer = ExecutionTraceObserver().register_callback(str(folder / "trace.json"))
        observer.start()
        yield
        observer.stop()
        observer.unregister_callback()
        assert (folder / "trace.json").read_text().count("c10d::allreduce_") >= BURST
    elif arm in OURS:
        with commtrace.record(folder, **OURS[arm]):
            yield
        if "steps" not in OURS[arm]:
            (rank,) = commtrace.load(folder).ranks
            assert rank.events("process")[0]["hook"] == OURS[arm]["hook"], "the native hook does not run on this torch"
            assert len(rank.ops) >= BURST
            assert all(op.site for op in rank.ops)
    else:
        yield


def _flight_entries(backend: str) -> list[dict[str, Any]]:
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace")
    return list(pickle.loads(dump()).get("entries", []))


def _serve(arm: str, backend: str, load: Load, folder: Path, core: int, parent: Connection) -> None:
    if arm != FLIGHT_RECORDER:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    burst = load.work(join_alone(backend))
    with _recorded(arm, folder):
        for _ in range(load.warm_up_bursts):
            burst()
        if backend != "gloo":  # whose ops are a dialogue with other threads
            os.sched_setaffinity(0, {core})  # this thread alone: the recorders' own have started
        parent.send(None)
        while parent.recv():
            parent.send(burst())
    entries = _flight_entries(backend)
    assert bool(entries) == (arm == FLIGHT_RECORDER)
    assert all(entry["frames"] for entry in entries)
    dist.destroy_process_group()


def measure(backend: str, load: Load, processes: int, rounds: int, arms: tuple[str, ...]) -> Mapping[str, Timing]:
    context, core = torch.multiprocessing.get_context("fork"), max(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        workers = []
        for arm in arms * processes:
            ours, theirs = context.Pipe()
            arguments = (arm, backend, load, Path(tempfile.mkdtemp(dir=scratch)), core, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            workers.append((arm, process, ours, list[float]()))
        for _, _, pipe, _ in workers:
            pipe.recv()
        for turn in range(1 + rounds):
            for _, _, pipe, times in workers[:: 1 if turn % 2 else -1]:
                pipe.send(True)
                times.append(pipe.recv())
        for _, _, pipe, _ in workers:
            pipe.send(False)
        for arm, process, _, _ in workers:
            process.join()
            if process.exitcode:
                raise SystemExit(f"the arm {arm} failed")
    means = {arm: [statistics.mean(times[1:]) for of, _, _, times in workers if of == arm] for arm in arms}
    return {arm: Timing(statistics.mean(it), statistics.stdev(it) / processes**0.5) for arm, it in means.items()}

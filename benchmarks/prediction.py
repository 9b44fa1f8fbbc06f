"""How well `replay --backend sim` predicts a job on faster links, on slower ones, and on twice the ranks.

    python benchmarks/prediction.py [--backend gloo|nccl] [--part rates|ranks] [--jobs ddp] [--keep FOLDER]

Each rank is a host of its own: a network namespace on one bridge, whose link out is limited with `tc`. Nothing outside
is reachable. It needs torch, commtrace, `ip`, `tc`, `unshare` and `nsenter`. A job is recorded once, and each
prediction is set against the mean step of a real run. The exit code is 1 if one is off by more than its bar.
"""

import argparse
import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from jobs import fork_ranks, workloads

# isort: split
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import commtrace

CLONE_NEWNET, CLONE_NEWUTS = 0x40000000, 0x04000000
WIDTH, STAGES = 256, 2
# A job's first steps allocate, and DDP rebuilds its buckets.
FIRST_STEP, STEPS = 2, 18


def pipeline(job: workloads.Job, sleep_s: float = 0) -> workloads.Step:
    """1F1B over two stages with messages of 1 MiB. Its replicas sum their gradients."""
    ranks = torch.arange(job.world).reshape(-1, STAGES)
    stages, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
    replicas, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist())
    part = torch.nn.PReLU(job.width).to(job.device) if sleep_s else torch.nn.Linear(job.width, job.width).to(job.device)
    part.register_forward_hook(lambda *_: time.sleep(sleep_s))
    stage = PipelineStage(part, job.rank % STAGES, STAGES, job.device, group=stages)
    schedule, batch = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss), job.batch(4096)
    gradients = torch.zeros(1 << 19, device=job.device)

    def step() -> torch.Tensor:
        schedule.step(batch) if job.rank % STAGES == 0 else schedule.step(target=batch)
        if job.world > STAGES:
            dist.all_reduce(gradients, group=replicas)
        return gradients[0]

    return step


def asleep(workload: Callable[[workloads.Job], workloads.Step]) -> Callable[[workloads.Job], workloads.Step]:
    """With one row for a batch, and a sleep in place of the compute."""

    def make(job: workloads.Job) -> workloads.Step:
        job.batch = lambda rows=1: workloads.Job.batch(job, rows)
        step = workload(job)
        return lambda: time.sleep(0.05) or step()

    return make


JOBS = {"ddp": workloads.ddp, "fsdp": workloads.fsdp, "pipeline": pipeline}
ASLEEP = {"ddp": asleep(workloads.ddp), "fsdp": asleep(workloads.fsdp), "pipeline": lambda job: pipeline(job, 0.02)}


def shell(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)


def become_host(rank: int, mbit: float) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWUTS):
        raise OSError(ctypes.get_errno(), "cannot make a namespace")
    socket.sethostname(f"host{rank}")
    port, switch = f"port{os.getpid()}", os.getppid()
    shell(f"""
        ip link add eth0 type veth peer name {port} netns {switch}
        nsenter --target={switch} --net ip link set {port} master switch up
        ip link set eth0 address 02:00:00:00:00:{rank + 1:02x} up; ip link set lo up
        ip address add 10.77.0.{rank + 1}/24 dev eth0
        tc qdisc add dev eth0 root tbf rate {mbit}mbit burst 128kb latency 100ms
    """)
    os.environ.update(MASTER_ADDR="10.77.0.1", LOCAL_RANK="0", GLOO_SOCKET_IFNAME="eth0")


def run(
    make: Callable[..., workloads.Step], backend: str, ranks: int, mbit: float, shards: Path | None
) -> tuple[float, int]:
    """The job's mean step in ms, and how many packets its link dropped, on rank 0."""

    def run_rank() -> tuple[float, int]:
        rank, device = int(os.environ["RANK"]), torch.device("cuda:0" if backend == "nccl" else "cpu")
        become_host(rank, mbit)
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="eth0", NCCL_IB_DISABLE="1")
        torch.set_num_threads(1)
        with commtrace.record(shards) if shards else contextlib.nullcontext():
            dist.init_process_group(backend)
            step, ends = make(workloads.Job(rank, ranks, device, WIDTH)), []
            for _ in range(STEPS):
                step().item()
                commtrace.step()
                ends.append(time.perf_counter())
            dist.barrier()
            dist.destroy_process_group()
        time.sleep(0.2)
        (link,) = json.loads(subprocess.check_output(["tc", "-statistics", "-json", "qdisc", "show", "dev", "eth0"]))
        return (ends[-1] - ends[FIRST_STEP - 1]) / (STEPS - FIRST_STEP) * 1e3, link["drops"]

    return fork_ranks(run_rank, ranks, backend)


def predict(trace: Path, *options: str) -> tuple[float, list[float]]:
    command = ["replay", trace, "--backend", "sim", "--warmup", str(FIRST_STEP), "--json", *options]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return report["mean_step_ms"], report["simulation"]["mean_step_range_ms"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    parser.add_argument("--part", choices=("rates", "ranks"), action="append")
    parser.add_argument("--jobs", choices=JOBS, nargs="+", default=JOBS)
    parser.add_argument("--mbit", type=float, default=200, help="the rate at which a job is recorded")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    if not os.environ.get("ON_SWITCH"):
        as_root = ["--map-root-user"] if os.getuid() else []
        os.execvpe("unshare", ["unshare", *as_root, "--net", *sys.orig_argv], os.environ | {"ON_SWITCH": "1"})
    shell("ip link add switch type bridge; ip link set switch up; ip link set lo up")
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        for part, name in ((part, name) for part in args.part or ("rates", "ranks") for name in args.jobs):
            trace = (args.keep or Path(scratch)) / f"{part}-{name}"
            make, ranks = (JOBS[name], 2) if part == "rates" else (ASLEEP[name], 4 if name == "pipeline" else 2)
            recorded_ms, _ = run(make, args.backend, ranks, args.mbit, trace)
            rates = [(ranks, scale, 0.05, "--bandwidth-scale", scale) for scale in (0.25, 4)]
            for count, scale, bar, option, value in (
                rates if part == "rates" else [(2 * ranks, 1, 0.1, "--ranks", 2 * ranks)]
            ):
                kept = args.keep and args.keep / f"{part}-{name}-{value}"
                real_ms, drops = run(make, args.backend, count, args.mbit * scale, kept)
                predicted_ms, (low, high) = predict(trace, option, str(value))
                passed &= abs(predicted_ms / real_ms - 1) <= bar
                print(
                    f"{name}, {recorded_ms:.0f} ms on {ranks} ranks, with {option} {value}: {real_ms:.0f} ms,",
                    f"predicted {predicted_ms:.0f} ({low:.0f} to {high:.0f}), {predicted_ms / real_ms - 1:+.1%};",
                    f"{drops} packets dropped",
                    flush=True,
                )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

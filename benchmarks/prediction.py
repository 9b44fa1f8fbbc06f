"""How well `replay --backend sim` predicts a job on faster links, on slower ones, and on twice the ranks.

    python benchmarks/prediction.py [--backend gloo|nccl] [--part rates|ranks] [--jobs ddp] [--mbit 200] [--keep FOLDER]

Each rank is a host of its own: a network namespace on one bridge, whose link out is limited with `tc`. Nothing outside
is reachable. It needs torch, commtrace, `ip`, `tc`, `unshare` and `nsenter`. Each prediction is set against
the mean step of a real run, which is recorded too. The exit code is 1 if one is off by more than its bar.
"""

import argparse
import ctypes
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from jobs import fork_ranks, workloads

# isort: split
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import commtrace

CLONE_NEWNET, CLONE_NEWUTS = 0x40000000, 0x04000000
STAGES = 2
# A job's first steps allocate, and DDP rebuilds its buckets.
FIRST_STEP = 2


def pipeline(job: workloads.Job, sleep_s: float = 0) -> workloads.Step:
    """1F1B over two stages with messages of 1,024 rows. Its replicas sum their gradients."""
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


JOBS = {
    "rates": {
        "ddp": workloads.ddp,
        "fsdp": workloads.fsdp,
        "pipeline": workloads.pipeline,
        "messages": pipeline,
        "hidden": lambda job: pipeline(job, 0.06),
    },
    "ranks": {
        "ddp": asleep(workloads.ddp),
        "fsdp": asleep(workloads.fsdp),
        "messages": lambda job: pipeline(job, 0.02),
    },
}


def shell(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)


def become_host(rank: int, mbit: float, congestion: str) -> None:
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
        echo {congestion} > /proc/sys/net/ipv4/tcp_congestion_control
    """)
    os.environ.update(MASTER_ADDR="10.77.0.1", LOCAL_RANK="0", GLOO_SOCKET_IFNAME="eth0")


def sent_bytes() -> int:
    """Headers count once for a whole offloaded packet, so a full link shows about 96% of its rate."""
    return int(Path("/proc/net/dev").read_text().partition("eth0:")[2].split()[8])


def run(
    make: Callable[..., workloads.Step], args: argparse.Namespace, ranks: int, mbit: float, shards: Path
) -> tuple[float, float]:
    """The job's mean step in ms, and the share of its rate that the link carried, on rank 0."""

    def run_rank() -> tuple[float, float]:
        rank, device = int(os.environ["RANK"]), torch.device("cuda:0" if args.backend == "nccl" else "cpu")
        become_host(rank, mbit, args.congestion)
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="eth0", NCCL_IB_DISABLE="1")
        torch.set_num_threads(1)
        with commtrace.record(shards):
            dist.init_process_group(args.backend)
            step, ends = make(workloads.Job(rank, ranks, device, args.width)), []
            for _ in range(FIRST_STEP + args.steps):
                step().item()
                commtrace.step()
                ends.append((time.perf_counter(), sent_bytes()))
            dist.barrier()
            dist.destroy_process_group()
        time.sleep(0.2)
        seconds, sent = (last - first for first, last in zip(ends[FIRST_STEP - 1], ends[-1], strict=True))
        return seconds / args.steps * 1e3, sent * 8 / seconds / (mbit * 1e6)

    return fork_ranks(run_rank, ranks, args.backend)


def predict(trace: Path, *options: str) -> tuple[float, ...]:
    """The mean step in ms, and the ends of its range."""
    command = ["replay", trace, "--backend", "sim", "--warmup", str(FIRST_STEP), "--json", *options]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return report["mean_step_ms"], *report["simulation"]["mean_step_range_ms"]


def judge(part: str, name: str, make: Callable[..., workloads.Step], args: argparse.Namespace, folder: Path) -> bool:
    """Prints each prediction for one job. A round has a recording, and a real run of each thing that is predicted."""
    if part == "rates":
        ranks, mbit, bar, option = 2, args.mbit, 0.05, "--bandwidth-scale"
        arms: dict[float, tuple[int, float]] = {scale: (ranks, mbit * scale) for scale in (0.25, 4)}
    else:
        ranks, mbit, bar, option = 2 * STAGES if name == "messages" else 2, args.mbit / 2, 0.1, "--ranks"
        arms = {2 * ranks: (2 * ranks, mbit)}
    recorded, results = [], defaultdict(list)
    for index in range(args.rounds):
        trace = folder / f"{index}-{part}-{name}"
        recorded.append(run(make, args, ranks, mbit, trace))
        for value, (count, rate) in arms.items():
            real = run(make, args, count, rate, Path(f"{trace}-{value}"))
            results[value].append((*real, *predict(trace, option, str(value))))
    recorded_ms, recorded_use = map(statistics.fmean, zip(*recorded, strict=True))
    errors = []
    for value, rounds in results.items():
        real_ms, use, predicted_ms, low, high = map(statistics.fmean, zip(*rounds, strict=True))
        errors.append(predicted_ms / real_ms - 1)
        print(
            f"{name}, {recorded_ms:.0f} ms on {ranks} ranks, with {option} {value}: {real_ms:.0f} ms,",
            f"predicted {predicted_ms:.0f} ({low:.0f} to {high:.0f}), {errors[-1]:+.1%};",
            f"the link carried {recorded_use:.0%} and {use:.0%} of its rate",
            flush=True,
        )
    return all(abs(error) <= bar for error in errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    parser.add_argument("--part", choices=JOBS, action="append")
    parser.add_argument("--jobs", choices=JOBS["rates"], nargs="+")
    parser.add_argument("--mbit", type=float, default=200, help="the rate for recording; `ranks` runs at half of it")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=1, help="for jobs whose compute varies from run to run")
    parser.add_argument("--congestion", default="reno", help="TCP's; bbr leaves a slow link idle for part of the time")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    if not os.environ.get("ON_SWITCH"):
        as_root = ["--map-root-user"] if os.getuid() else []
        os.execvpe("unshare", ["unshare", *as_root, "--net", *sys.orig_argv], os.environ | {"ON_SWITCH": "1"})
    shell("ip link add switch type bridge; ip link set switch up; ip link set lo up")
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        jobs = ((part, name, make) for part in args.part or JOBS for name, make in JOBS[part].items())
        for part, name, make in (job for job in jobs if not args.jobs or job[1] in args.jobs):
            passed &= judge(part, name, make, args, args.keep or Path(scratch))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

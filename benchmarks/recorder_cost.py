"""What recording costs a job, beside torch's own recorders.

    python benchmarks/recorder_cost.py nccl|gloo [--part decode|op|step|bytes|memory]

It needs torch and commtrace, and a GPU for nccl. Shards go to TMPDIR, which should be on a disk. The exit code is 1
unless every bar holds.
"""

import argparse
import contextlib
import gc
import math
import os
import statistics
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import recorder_arms as arms
import torch
import torch.distributed as dist

import commtrace
import jobs

STEP_BAR, BYTES_BAR, GROWTH_BAR = 0.01, 64, 1 << 20
# The first steps of a job allocate, and DDP rebuilds its buckets.
WARM_UP_STEPS = 3
LONG_JOB_STEPS = 512
# A recording writes its call stacks once, and goes by the pace of its last four steps.
SETTLING_STEPS = 4


def verdict(bar: str, holds: bool) -> bool:
    print("HOLDS: " if holds else "MISSED:", bar, flush=True)
    return holds


def _contest(args: argparse.Namespace, load: arms.Load, peer: str, ours: str, share: float, *others: str) -> bool:
    timings = arms.measure(args.backend, load, args.processes, args.rounds, (arms.BASELINE, peer, ours, *others))
    plain = timings[arms.BASELINE]
    added = {arm: timing.microseconds - plain.microseconds for arm, timing in timings.items()}
    print("| Recorder | µs | Standard error | Added, µs |\n|---|--:|--:|--:|")
    for arm, timing in timings.items():
        print(f"| {arm} | {timing.microseconds:.2f} | {timing.error:.2f} | {added[arm]:.2f} |")
    room = share * added[peer] - added[ours]
    error = math.hypot(share * timings[peer].error, timings[ours].error, (1 - share) * plain.error)
    text = f"{ours} adds {added[ours] / added[peer]:.2f} of what {peer} does; the bar is {share}"
    return verdict(f"{text}, which is {abs(room) / error:.1f} standard errors away", room >= 0)


def decode(args: argparse.Namespace) -> bool:
    """An eager decode step with 64 all-reduces, on one rank."""
    others = (arms.TIMED, arms.UNTIMED) if args.all_arms else ()
    return _contest(args, arms.Load(arms.decode_steps, 16), arms.FLIGHT_RECORDER, arms.DEFAULT, 0.5, *others)


def op(args: argparse.Namespace) -> bool:
    """Host time for an op and its wait in a tight loop, on one rank."""
    others = (arms.TIMED, arms.PORTABLE, arms.EARLY, arms.OBSERVER) if args.all_arms else ()
    return _contest(args, arms.Load(arms.small_ops, 16), arms.FLIGHT_RECORDER, arms.DEFAULT, 1.0, *others)


def _trainer(name: str, args: argparse.Namespace) -> Callable[[], float]:
    """Join the job. Returns a function that runs a step to its end, and gives its seconds."""
    job = jobs.workloads.Job(*jobs.workloads.start(args.backend), args.width)
    step = jobs.workloads.WORKLOADS[name](job)

    def timed_step() -> float:
        began = time.perf_counter()
        step().item()
        jobs.workloads.drain(job.device)
        return time.perf_counter() - began

    for _ in range(WARM_UP_STEPS):
        timed_step()
    return timed_step


def step(args: argparse.Namespace) -> bool:
    """Step time, with the default options. Two runs differ by more than the bar, so blocks of one run take turns."""

    def alternate(name: str, folder: str) -> list[tuple[float, float]]:
        timed_step = _trainer(name, args)
        gc.freeze()  # a full collection of torch's objects would take as long as several steps of one arm

        def marked_step() -> float:
            began = time.perf_counter()
            timed_step()
            commtrace.step()
            return time.perf_counter() - began

        def block(is_recorded: bool, pair: int) -> float:
            with commtrace.record(folder) if is_recorded else contextlib.nullcontext():
                # A recording times all of its first steps. So each block goes on where the last left off in a long job.
                for _ in range(LONG_JOB_STEPS + pair * args.block):
                    commtrace.step()
                return statistics.mean([marked_step() for _ in range(SETTLING_STEPS + args.block)][SETTLING_STEPS:])

        orders = [(False, True) if pair % 2 else (True, False) for pair in range(args.pairs)]
        pairs = [{is_recorded: block(is_recorded, at) for is_recorded in order} for at, order in enumerate(orders)]
        dist.destroy_process_group()
        return [(pair[False], pair[True]) for pair in pairs]

    print("| Job | Unrecorded, ms | Recorded, ms | Added | Standard error |\n|---|--:|--:|--:|--:|")
    jobs.models.preload()
    shares = {}
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            pairs = jobs.fork_ranks(lambda name=name: alternate(name, folder), args.ranks, args.backend)
            assert len(os.listdir(folder)) == args.ranks * args.pairs
        plain, recorded = (statistics.mean(times) for times in zip(*pairs, strict=True))
        error = statistics.stdev(after - before for before, after in pairs) / math.sqrt(len(pairs)) / plain
        shares[name] = (recorded / plain - 1, error)
        print(
            f"| {name} | {plain * 1e3:.2f} | {recorded * 1e3:.2f} | {shares[name][0]:+.2%} | {error:.2%} |", flush=True
        )
    held = []
    for name, (share, error) in shares.items():
        doubt = " (noise could turn this)" if abs(share - STEP_BAR) < 2 * error else ""
        text = f"{name}'s step grows by {share:+.2%}; the bar is {STEP_BAR:.0%}{doubt}"
        held.append(verdict(text, share <= STEP_BAR))
    return all(held)


def size(args: argparse.Namespace) -> bool:
    """Bytes an op for one rank of ddp."""

    def train(folder: str) -> None:
        with commtrace.record(folder):
            timed_step = _trainer("ddp", args)
            for _ in range(args.steps):
                timed_step()
            dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        jobs.fork_ranks(lambda: train(folder), 1, args.backend)
        (shard,) = (path.read_bytes() for path in Path(folder).iterdir())
        (rank,) = commtrace.load(folder).ranks
    heads = (struct.unpack_from("<8s24xI", shard, offset) for offset in range(0, len(shard), 64 << 10))
    each = sum(length for magic, length in heads if magic in (b"segment\n", b"lasting\n")) / len(rank.ops)
    print(f"{len(rank.ops):,} ops, in {len(rank.records):,} records. The file, with its header and the room that is")
    print(f"ready for more, has {len(shard):,} bytes, or {len(shard) / len(rank.ops):.1f} an op.")
    return verdict(f"the records take {each:.1f} bytes an op; the bar is {BYTES_BAR}", each <= BYTES_BAR)


def memory(args: argparse.Namespace) -> bool:
    """Resident memory over very many ops and waits, which only a backend that does nothing gets through soon."""

    def run(folder: str | None) -> list[int]:
        tensor, resident = arms.join_alone(args.memory_backend), []
        group = dist.group.WORLD
        with commtrace.record(folder, hook="native") if folder else contextlib.nullcontext():
            for _ in range(10):
                for _ in range(args.ops // 10):
                    group.allreduce([tensor]).wait()
                tensor.item()
                resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"))
        dist.destroy_process_group()
        return resident

    plain = jobs.fork_ranks(lambda: run(None), 1, args.memory_backend)
    with tempfile.TemporaryDirectory() as folder:
        recorded = jobs.fork_ranks(lambda: run(folder), 1, args.memory_backend)
        written = sum(path.stat().st_size for path in Path(folder).iterdir())
    assert written > 16 * args.ops, "the ops were not recorded"
    print(f"{args.ops:,} ops on {args.memory_backend} left a shard of {written >> 20} MiB. After each tenth, in MiB:")
    for name, sizes in ("unrecorded", plain), ("recorded", recorded):
        print(f"{name:>10}:", *(f"{size / 2**20:.1f}" for size in sizes))
    growth = (max(recorded) - recorded[0]) - (max(plain) - plain[0])
    text = f"after the first tenth, recording adds {growth >> 10} KiB of growth; the bar is {GROWTH_BAR >> 10} KiB"
    return verdict(text, growth <= GROWTH_BAR)


PARTS = {"decode": decode, "op": op, "step": step, "bytes": size, "memory": memory}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=("nccl", "gloo"))
    parser.add_argument("--part", choices=PARTS, action="append", help="run this part only; may be repeated")
    parser.add_argument(
        "--processes", type=int, default=3, help="decode and op: processes for each recorder, at least 2"
    )
    parser.add_argument("--all-arms", action="store_true", help="decode and op: other options and recorders too")
    parser.add_argument("--rounds", type=int, default=12, help="decode and op: bursts for each process")
    parser.add_argument("--jobs", nargs="+", default=("llama_ddp", "llama_fsdp"), help="step: its jobs")
    parser.add_argument("--ranks", type=int, default=1, help="step: ranks")
    parser.add_argument("--pairs", type=int, default=20, help="step: pairs of blocks, at least 2")
    parser.add_argument("--block", type=int, default=16, help="step: timed steps in a block")
    parser.add_argument("--width", type=int, default=1024, help="step and bytes: the model's width")
    parser.add_argument("--steps", type=int, default=1000, help="bytes: steps")
    parser.add_argument("--ops", type=int, default=10_000_000, help="memory: ops")
    parser.add_argument("--memory-backend", choices=("null", "nccl", "gloo"), default="null")
    args = parser.parse_args()
    if min(args.processes, args.pairs) < 2:
        parser.error("a standard error needs --processes and --pairs of at least 2")
    if args.backend == "nccl" and not torch.cuda.is_available():
        parser.error("nccl needs a GPU, and torch finds none; try gloo")
    held = []
    for name in args.part or PARTS:
        print(f"\nPart {name}. {PARTS[name].__doc__}\n", flush=True)
        held.append(PARTS[name](args))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())

"""What `commtrace watch` takes to follow a large job, and how soon it reports a slowdown and a hang.

    python benchmarks/watch.py [--ranks 1024] [--seconds 120] [--step-ms 720] [--hang skip|size|stall]

It needs commtrace, cargo to build the generator of traces, and 2 GB of disk. A generated job writes its shards in real
time. It has run for 60 steps when the watch begins. After two thirds of --seconds its steps take half as long again,
and then it hangs. The exit code is 1 if the watcher takes over a fifth of a core, if its memory grows by a tenth from
the first half of the steady part to the second, if the slowdown takes over 20 steps, or if the hang is wrong or takes
over 10 s.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapes import CULPRIT, FINDINGS, ROOT, build_generator, cargo_build

OPS_A_STEP, SLOTS_A_STEP = 20, 18
HEAD_START_STEPS = 60
MOST_CORES, MOST_GROWTH, MOST_STEPS, MOST_SECONDS = 0.2, 1.1, 20, 10
STALL_TIMEOUT_S = 20


@dataclass(frozen=True)
class Sample:
    time: float
    cpu_seconds: float
    mib: float


def sample(pid: int) -> Sample:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks, pages = int(fields[11]) + int(fields[12]), int(fields[21])
    return Sample(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK"), pages * resource.getpagesize() / 2**20)


def cores(samples: list[Sample]) -> float:
    return (samples[-1].cpu_seconds - samples[0].cpu_seconds) / (samples[-1].time - samples[0].time)


def collect(lines: Iterable[str] | None) -> list[tuple[float, str]]:
    """A list that gets each line with its time, as it comes."""
    found: list[tuple[float, str]] = []

    def read() -> None:
        for line in lines or ():
            found.append((time.monotonic(), line.strip()))

    threading.Thread(target=read, daemon=True).start()
    return found


def follow(folder: Path, args: argparse.Namespace) -> tuple[list[Sample], dict[str, float], dict[str, Any]]:
    """The watcher's use over time, when the job said what, and the watcher's first event of each kind with its time."""
    step_s, trace = args.step_ms / 1e3, folder / "job.msgpack"
    steady_steps = HEAD_START_STEPS + round(args.seconds * 2 / 3 / step_s)
    steps = steady_steps + max(round(args.seconds / 3 / step_s / 1.5), MOST_STEPS + 5)
    flags = [f"--ranks={args.ranks}", f"--ops={steps * OPS_A_STEP}", f"--hang={args.hang}", f"--culprit={CULPRIT}"]
    subprocess.run([args.generator or build_generator(), trace, "--seed=1", "--members-only", *flags], check=True)
    player = args.player or cargo_build(ROOT, "commtrace-generator", "play")
    # The job creates its groups first, and a group takes a slot, as an op does.
    start_s = 2 * (args.ranks // 8 + args.ranks // 4 + 33) / SLOTS_A_STEP * step_s
    times = [f"--head-start={start_s + HEAD_START_STEPS * step_s}", f"--slow-at={start_s + steady_steps * step_s}"]
    play = [player, trace, folder / "shards", f"--stretch={args.step_ms / SLOTS_A_STEP}", *times]
    timeout = STALL_TIMEOUT_S if args.hang == "stall" else 3600
    watch = [args.commtrace, "watch", folder / "shards", "--json", "--listen=0", f"--hang-timeout={timeout}"]
    with subprocess.Popen(play, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        assert job.stdout.readline() == "ready\n"
        said = collect(job.stdout)
        with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
            lines, samples = collect(watcher.stdout), [sample(watcher.pid)]
            while not any('"event":"hang"' in line for _, line in lines) and len(samples) < 30 * args.seconds:
                time.sleep(0.1)
                samples.append(sample(watcher.pid))
            watcher.kill()
        job.kill()
    if args.events:
        print(*(f"{at - samples[0].time:5.1f} {line[:200]}" for at, line in sorted(lines + said)), sep="\n")
    events = [json.loads(line) | {"at": at} for at, line in lines]
    return samples, {line: at for at, line in said}, {event["event"]: event for event in reversed(events)}


def measure(folder: Path, args: argparse.Namespace) -> bool:
    samples, said, events = follow(folder, args)
    steady = [it for it in samples if it.time < said["slow"]]
    early, late = (max(it.mib for it in half) for half in (steady[: len(steady) // 2], steady[len(steady) // 2 :]))
    steps = (events["slowdown"]["at"] - said["slow"]) / (1.5 * args.step_ms / 1e3)
    seconds = events["hang"]["at"] - said["hung"] - (STALL_TIMEOUT_S if args.hang == "stall" else 0)
    finding = events["hang"]["finding"]
    print("| Ranks | Cores, steady | Cores, in all | Peak MiB, first half | Second half | In all ", end="")
    print("| Slowdown, steps | Hang, s |\n|--:|--:|--:|--:|--:|--:|--:|--:|")
    print(f"| {args.ranks:,} | {cores(steady):.2f} | {cores(samples):.2f} | {early:.0f} | {late:.0f} ", end="")
    print(f"| {max(it.mib for it in samples):.0f} | {steps:.0f} | {seconds:.1f} |")
    is_right = (finding["kind"], finding["culprits"]) == (FINDINGS[args.hang][0], [CULPRIT])
    is_cheap = cores(samples) <= MOST_CORES and late <= MOST_GROWTH * early
    return is_right and is_cheap and 0 < steps <= MOST_STEPS and seconds <= MOST_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024, help="a multiple of 32")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--step-ms", type=float, default=720)
    parser.add_argument("--hang", choices=FINDINGS, default="skip")
    parser.add_argument("--events", action="store_true", help="print the job's and the watcher's, with their times")
    parser.add_argument("--commtrace", default="commtrace")
    parser.add_argument("--generator", type=Path, help="benchmarks/generator's generate, if it has been built")
    parser.add_argument("--player", type=Path, help="and its play")
    args = parser.parse_args()
    # The job keeps a file open for each rank.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        return 0 if measure(Path(folder), args) else 1


if __name__ == "__main__":
    sys.exit(main())

"""How close a replay's step time comes to the job's: as recorded, and under NCCL settings that the trace never saw.

    python benchmarks/step_time.py [--pairs 5] [--part fidelity|prediction] [--jobs ddp,fsdp] [--keep FOLDER]

It needs a GPU, torch and commtrace. Each job is recorded once, under NCCL's defaults. Then the job, unrecorded, and the
replay of that trace take turns. An error is the replays' mean over the jobs' mean, less one, and it passes if it is
within the bar plus the jobs' own standard error. The exit code is 1 if the median or the worst error does not pass.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jobs import run_job

# Enough steps for a steady median in a few seconds.
STEPS = {"ddp": 14, "fsdp": 12, "pipeline": 60, "experts": 60, "decode": 100, "overlapped": 10}
# The job's first steps allocate, and DDP rebuilds its buckets.
FIRST_STEP = 2


@dataclass(frozen=True)
class Part:
    jobs: tuple[str, ...]
    settings: tuple[Mapping[str, str], ...]
    median_bar: float
    worst_bar: float


PARTS = {
    "fidelity": Part(tuple(STEPS), ({},), 0.03, 0.08),
    "prediction": Part(
        ("ddp", "fsdp", "overlapped"), ({"NCCL_MAX_NCHANNELS": "1"}, {"NCCL_BUFFSIZE": "1048576"}), 0.05, 0.12
    ),
}


class Bench:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder, self.args = folder, args

    def job(self, name: str, settings: Mapping[str, str], shards: Path | None = None) -> float:
        options = ["--backend", self.args.backend, "--width", str(self.args.width), "--steps", str(STEPS[name])]
        return run_job(name, options, self.args.ranks, settings, shards)

    def trace(self, name: str) -> Path:
        trace = self.folder / f"{name}.msgpack"
        if not trace.exists():
            with tempfile.TemporaryDirectory() as shards:
                self.job(name, {}, Path(shards))
                subprocess.run(["commtrace", "merge", shards, "-o", trace], check=True, capture_output=True)
        return trace

    def replay(self, name: str, settings: Mapping[str, str], pace: str) -> float:
        saved = self.folder / ("-".join([name, *settings, pace]) + ".run.msgpack")
        command = ["replay", self.trace(name), "--steps", f"{FIRST_STEP}..", "--pace", pace, "--json"]
        result = subprocess.run([*command, "-o", saved, "--force"], env={**os.environ, **settings}, capture_output=True)
        if result.returncode:
            sys.exit(f"the replay of {name} failed:\n{result.stderr.decode()}{result.stdout.decode()}")
        return float(json.loads(result.stdout)["step_ms"])

    def shares(self, name: str) -> list[str]:
        """The share of the recorded steps that is compute, and the share of their communication that it hides."""
        command = ["commtrace", "show", self.trace(name), "--steps", f"{FIRST_STEP}..", "--json"]
        steps = [step for rank in json.loads(subprocess.check_output(command))["ranks"] for step in rank["step_times"]]
        whole, compute, hidden, exposed = (
            sum(step[f"{part}_ms"] for step in steps) for part in ("step", "compute", "hidden", "exposed")
        )
        return [f"{compute / whole:.0%}", f"{hidden / (hidden + exposed):.0%}"] if hidden + exposed else ["-", "-"]

    def measure(self, name: str, settings: Mapping[str, str]) -> float:
        """Print one row, and return how far its error goes beyond the job's standard error."""
        shares = self.shares(name)
        pairs = [(self.job(name, settings), self.replay(name, settings, "recorded")) for _ in range(self.args.pairs)]
        jobs, replays = zip(*pairs, strict=True)
        job, replay, gapless = statistics.mean(jobs), statistics.mean(replays), self.replay(name, settings, "none")
        noise = statistics.stdev(jobs) / len(jobs) ** 0.5 / job if len(jobs) > 1 else 0.0
        words = [name, " ".join(f"`{key}={value}`" for key, value in settings.items()) or "defaults", *shares]
        times = [f"{job:.2f}", f"{noise:.1%}", f"{replay:.2f}", f"{replay / job - 1:+.1%}", f"{gapless / job - 1:+.1%}"]
        print("|", " | ".join(words + times), "|", flush=True)
        return max(0.0, abs(replay / job - 1) - noise)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--part", choices=PARTS, help="run one part only")
    parser.add_argument("--jobs", type=lambda text: text.split(","), default=list(STEPS), help="run these only")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--backend", choices=("nccl", "gloo"), default="nccl", help="gloo only tries the script out")
    parser.add_argument("--keep", type=Path, help="keep the traces in this folder, and use those that it has")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(STEPS):
        parser.error(f"there is no job {unknown.pop()}; there are {', '.join(STEPS)}")

    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.keep or Path(scratch), args)
        bench.folder.mkdir(parents=True, exist_ok=True)
        for title, part in PARTS.items():
            cases = [(name, settings) for name in part.jobs if name in args.jobs for settings in part.settings]
            if args.part not in (None, title) or not cases:
                continue
            print(f"\n{title.capitalize()}: {args.ranks} ranks, width {args.width}, {args.pairs} pairs\n")
            print("| Job | Setting | Compute | Hidden | Job, ms | Its standard error | Replay, ms | Error ", end="")
            print("| With `--pace none` |\n|---|---" + "|--:" * 7 + "|")
            errors = [bench.measure(name, settings) for name, settings in cases]
            median, worst = statistics.median(errors), max(errors)
            within = median <= part.median_bar and worst <= part.worst_bar
            print(f"\nBeyond the standard error: {median:.1%} at the median, {worst:.1%} at worst. That is", end=" ")
            print("within" if within else "NOT within", f"{part.median_bar:.0%} and {part.worst_bar:.0%}.")
            passed &= within
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

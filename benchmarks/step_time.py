"""How close a replay's step time comes to the job's: as recorded, and under NCCL settings that the trace never saw.

    python benchmarks/step_time.py [--pairs 5] [--part cpu|torch|fidelity|models|prediction] [--jobs ddp] [--keep DIR]

It needs torch and commtrace, and a GPU for all but the cpu and torch parts, whose jobs run on gloo. Each job is
recorded under its library's defaults: once, or in the models part for each pair. Then the job, unrecorded, and the
replay of that trace take turns. An error is the replays' mean over the jobs' mean, less one, and it passes if it is
within the bar plus the jobs' own standard error. The exit code is 1 if a part fails.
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
from typing import Any

import torch

from jobs import models, run_job, schedule_for_gloo

# Enough steps for a steady median in a few seconds.
GPU_JOBS = {"ddp": 14, "fsdp": 12, "pipeline": 60, "experts": 60, "decode": 100, "overlapped": 10}
# Enough for most steps to be untimed, where they are short.
MODELS = {
    "graph_compute": 50,
    "graph_decode": 500,
    "eager_decode": 200,
    "generate": 40,
    "llama_ddp": 100,
    "llama_fsdp": 100,
}
# Where ranks share a GPU, those steps take a tenth of a second or more.
SHARED_STEPS = 12
STEPS = GPU_JOBS | MODELS | {"sleeper": 50, "straggler": 20}
# The job's first steps allocate, and DDP rebuilds its buckets.
FIRST_STEP = 2


@dataclass(frozen=True)
class Part:
    jobs: tuple[str, ...]
    settings: tuple[Mapping[str, str], ...]
    median_bar: float
    worst_bar: float
    library: str = "nccl"
    """The job's."""
    backend: str = "nccl"
    """The replay's."""
    records_each_pair: bool = False
    """Where the host sets the pace, two runs differ by as much as the bar, and a replay keeps its own run's pace."""


PARTS = {
    "cpu": Part(("sleeper",), ({},), 0.05, 0.05, "gloo", "cpu"),
    "torch": Part(("ddp",), ({},), 0.10, 0.10, "gloo", "torch"),
    "fidelity": Part(tuple(GPU_JOBS), ({},), 0.03, 0.08),
    "models": Part(tuple(MODELS), ({},), 0.03, 0.03, records_each_pair=True),
    "prediction": Part(
        ("ddp", "fsdp", "overlapped"), ({"NCCL_MAX_NCHANNELS": "1"}, {"NCCL_BUFFSIZE": "1048576"}), 0.05, 0.12
    ),
}


def summary(trace: Path, *options: str) -> Any:
    return json.loads(subprocess.check_output(["commtrace", "show", trace, "--json", *options]))


def show(trace: Path, *options: str) -> list[list[dict[str, float]]]:
    """Each rank's steps."""
    return [rank["step_times"] for rank in summary(trace, *options)["ranks"]]


class Bench:
    def __init__(self, folder: Path, part: Part, args: argparse.Namespace) -> None:
        self.folder, self.part, self.args = folder / part.library, part, args
        self.folder.mkdir(parents=True, exist_ok=True)

    def job(self, name: str, settings: Mapping[str, str], shards: Path | None = None) -> float:
        steps = SHARED_STEPS if name in MODELS and self.args.ranks > torch.cuda.device_count() else STEPS[name]
        options = ["--backend", self.part.library, "--width", str(self.args.width), "--steps", str(steps)]
        return run_job(name, options, self.args.ranks, settings, shards)

    def trace(self, name: str, pair: int = 0) -> Path:
        trace = self.folder / (f"{name}.{pair}.msgpack" if self.part.records_each_pair else f"{name}.msgpack")
        if not trace.exists():
            with tempfile.TemporaryDirectory() as shards:
                self.job(name, {}, Path(shards))
                subprocess.run(["commtrace", "merge", shards, "-o", trace], check=True, capture_output=True)
        return trace

    def replay(self, name: str, settings: Mapping[str, str], *options: str, pair: int = 0) -> tuple[float, Path]:
        """Its step time in ms, and its trace."""
        saved = self.folder / ("_".join([name, *settings, *options]) + ".run.msgpack")
        command = ["replay", self.trace(name, pair), "--backend", self.part.backend, *options]
        on_gloo = self.part.backend == "torch" and self.part.library == "gloo"
        command += ["--torch-backend", "gloo"] if on_gloo else []
        command += ["--steps", f"{FIRST_STEP}..", "--json", "-o", saved, "--force"]
        env, as_the_job = {**os.environ, **settings}, schedule_for_gloo if on_gloo else None
        result = subprocess.run(command, env=env, preexec_fn=as_the_job, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"the replay of {name} failed:\n{result.stderr}{result.stdout}")
        return float(json.loads(result.stdout)["step_ms"]), saved

    def shares(self, name: str) -> list[str]:
        """The share of the recorded steps that is compute, and the share of their communication that it hides."""
        steps = [step for rank in show(self.trace(name), "--steps", f"{FIRST_STEP}..") for step in rank]
        whole, compute, hidden, exposed = (
            sum(step[f"{part}_ms"] for step in steps) for part in ("step", "compute", "hidden", "exposed")
        )
        return [f"{compute / whole:.0%}", f"{hidden / (hidden + exposed):.0%}"] if hidden + exposed else ["-", "-"]

    def measure(self, name: str, settings: Mapping[str, str]) -> float:
        """Print one row, and return how far its error goes beyond the job's standard error."""

        def run_pair(pair: int) -> tuple[float, float, float]:
            recorded = summary(self.trace(name, pair), "--steps", f"{FIRST_STEP}..")["step_ms"]
            return recorded, self.job(name, settings), self.replay(name, settings, pair=pair)[0]

        shares = self.shares(name)
        recordings, jobs, replays = zip(*map(run_pair, range(self.args.pairs)), strict=True)
        recorded, job, replay = map(statistics.mean, (recordings, jobs, replays))
        gapless = self.replay(name, settings, "--pace", "none")[0] if self.args.gapless else None
        noise = statistics.stdev(jobs) / len(jobs) ** 0.5 / job if len(jobs) > 1 else 0.0
        words = [name, " ".join(f"`{key}={value}`" for key, value in settings.items()) or "defaults", *shares]
        times = [f"{job:.2f}", f"{noise:.1%}" if len(jobs) > 1 else "-", f"{recorded:.2f}", f"{replay:.2f}"]
        times += [f"{other / job - 1:+.1%}" if other else "-" for other in (replay, gapless)]
        print("|", " | ".join(words + times), "|", flush=True)
        return max(0.0, abs(replay / job - 1) - noise)

    def mend_straggler(self) -> bool:
        """Whether every rank's step gets shorter when only the straggler's gaps do."""
        print("\n| Rank | Step as recorded, ms | With `--compute-scale 1=0.33` |\n|--:|--:|--:|")
        runs = (show(self.replay("straggler", {}, *options)[1]) for options in ([], ["--compute-scale", "1=0.33"]))
        before, after = ([statistics.median(step["step_ms"] for step in rank) for rank in run] for run in runs)
        for rank, times in enumerate(zip(before, after, strict=True)):
            print("| {} | {:.1f} | {:.1f} |".format(rank, *times))
        mended = all(new < 0.9 * old for old, new in zip(before, after, strict=True))
        print("\nEvery" if mended else "\nNOT every", "rank's step is shorter with the straggler mended.")
        return mended


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--part", choices=PARTS, help="run one part only")
    parser.add_argument("--jobs", type=lambda text: text.split(","), default=list(STEPS), help="run these only")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--gapless", action=argparse.BooleanOptionalAction, default=True, help="try --pace none too")
    parser.add_argument("--keep", type=Path, help="keep the traces in this folder, and use those that it has")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(STEPS):
        parser.error(f"there is no job {unknown.pop()}; there are {', '.join(STEPS)}")

    if {"generate", "llama_ddp", "llama_fsdp"} & set(args.jobs) and args.part in (None, "models"):
        models.preload()
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        for title, part in PARTS.items():
            cases = [(name, settings) for name in part.jobs if name in args.jobs for settings in part.settings]
            if args.part not in (None, title) or not cases:
                continue
            if part.library == "nccl" and not torch.cuda.is_available():
                print(f"\nThe {title} part was NOT run: it needs a GPU.")
                passed = False
                continue
            print(f"\nPart {title}: {args.ranks} ranks, width {args.width}, {args.pairs} pairs\n")
            print("| Job | Setting | Compute | Hidden | Job, ms | Its standard error | As recorded, ms ", end="")
            print("| Replay, ms | Error | With `--pace none` |\n|---|---" + "|--:" * 8 + "|")
            bench = Bench(args.keep or Path(scratch), part, args)
            errors = [bench.measure(name, settings) for name, settings in cases]
            median, worst = statistics.median(errors), max(errors)
            within = median <= part.median_bar and worst <= part.worst_bar
            print(f"\nBeyond the standard error: {median:.1%} at the median, {worst:.1%} at worst. That is", end=" ")
            print("within" if within else "NOT within", f"{part.median_bar:.0%} and {part.worst_bar:.0%}.")
            passed &= within
            if title == "cpu":
                passed &= bench.mend_straggler()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""The time and memory that `check` and `show` take on large traces, and `check` beside torchfrtrace.

    python benchmarks/large_traces.py [--part memory|growth|groups|graphs|peer] [--short] [--rounds 3] [--keep FOLDER]

It needs commtrace, cargo to build the generator of traces, 7 GB of disk, 9 GB of memory, and for the peer part torch
2.11 or later. Times are the least of the rounds, in which the arms take turns. The exit code is 1 if a bar is missed,
or if a command does not find what was planted.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flight_recorder import write_dumps

ROOT = Path(__file__).resolve().parent.parent
MOST_MIB = 1024
MOST_GROWTH = 12
LEAST_SPEED_UP = 50
CULPRIT = 5
FINDINGS = {None: [], "skip": ["missing_op"], "size": ["size_mismatch"], "stall": ["rank_stalled"]}


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    status: int
    output: str


@dataclass(frozen=True)
class Trace:
    path: Path
    ops: int
    hang: str | None


def run(command: Sequence[object], merge_errors: bool = False) -> Run:
    # Linux starts a child's peak at its parent's, so this process must stay small.
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output if merge_errors else None)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        output.seek(0)
        return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, child.returncode, output.read())


def generate(generator: Path | None, *arguments: str | Path) -> None:
    cargo = ["cargo", "run", "-q", "--release", "-p", "commtrace-plan", "--example", "large_trace", "--"]
    subprocess.run([*([generator.resolve()] if generator else cargo), *arguments], cwd=ROOT, check=True)


def quickest(runs: Sequence[Run]) -> Run:
    return min(runs, key=lambda it: it.seconds)


class Bench:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder, self.args, self.passed = folder, args, True

    def verdict(self, holds: bool, claim: str) -> None:
        print(f"\n{'Holds' if holds else 'FAILS'}: {claim}.", flush=True)
        self.passed &= holds

    def trace(self, ranks: int, ops: int, hang: str | None = None, **options: int) -> Trace:
        settings = {"ranks": ranks, "ops": ops, **options} | ({"hang": hang, "culprit": CULPRIT} if hang else {})
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        path = self.folder / ("".join(flags).strip("-") + ".msgpack")
        if not path.exists():
            generate(self.args.generator, *flags, path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
        return Trace(path, ranks * ops, hang)

    def commtrace(self, verb: str, trace: Trace) -> Run:
        """Runs a verb, which must have seen every op, or found just what was planted."""
        result = run([self.args.commtrace, verb, trace.path, *(["--json"] if verb == "check" else [])])
        if verb == "show":
            right = result.status == 0 and "all_reduce" in result.output
        elif right := result.status == (3 if trace.hang else 0):
            report = json.loads(result.output)
            found = [(finding["kind"], finding["culprits"]) for finding in report["findings"]]
            right = found == [(kind, [CULPRIT]) for kind in FINDINGS[trace.hang]]
            right &= bool(trace.hang) or report["ops"] >= trace.ops
        if not right:
            self.verdict(False, f"{verb} is right about {trace.path.name}; it said {result.output[:500]}")
        return result

    def table(self, traces: dict[str, Trace], rounds: int) -> dict[tuple[str, str], Run]:
        runs: dict[tuple[str, str], list[Run]] = {(name, verb): [] for name in traces for verb in ("check", "show")}
        for name, verb in [*runs] * rounds:
            runs[name, verb].append(self.commtrace(verb, traces[name]))
        print("\n| Trace | File, MiB | Command | Time, s | CPU time, s | Peak memory, MiB |\n|---|--:|---|--:|--:|--:|")
        best = {}
        for (name, verb), results in runs.items():
            size, least = traces[name].path.stat().st_size / 2**20, quickest(results)
            best[name, verb] = Run(least.seconds, least.cpu_seconds, max(it.peak_mib for it in results), 0, "")
            print(f"| {name} | {size:.0f} | `{verb}` | {least.seconds:.2f} | {least.cpu_seconds:.2f} ", end="")
            print(f"| {best[name, verb].peak_mib:.0f} |")
        return best

    def fits(self, traces: dict[str, Trace]) -> None:
        peak = max(result.peak_mib for result in self.table(traces, 1).values())
        self.verdict(peak < MOST_MIB, f"at most {peak:.0f} MiB, against {MOST_MIB}")

    def memory(self) -> None:
        """1,024 ranks with 2,000 ops each."""
        self.fits({"healthy": self.trace(1024, 2000), "hung": self.trace(1024, 2000, "skip")})

    def growth(self) -> None:
        """1,024 ranks with ten times the ops."""
        few, many = (200, 2000) if self.args.short else (2000, 20000)
        for state, hang in {"healthy": None, "hung": "skip"}.items():
            names = [f"{state}, {ops:,} ops" for ops in (few, many)]
            traces = [self.trace(1024, ops, hang) for ops in (few, many)]
            best = self.table(dict(zip(names, traces, strict=True)), self.args.rounds)
            for verb in ("check", "show"):
                growth = best[names[1], verb].seconds / best[names[0], verb].seconds
                self.verdict(growth <= MOST_GROWTH, f"{verb} takes {growth:.1f} times as long, against {MOST_GROWTH}")

    def groups(self) -> None:
        """5,000 ranks with 200 ops each, and 10,000 groups, each of which every rank creates."""
        self.fits({"hung": self.trace(5000, 200, "skip", pp=5, groups=10_000)})

    def graphs(self) -> None:
        """A million launches, by 8 ranks, of a graph of 64 all-reduces."""
        hangs = {"healthy": None, "hung": "stall"}
        self.fits({name: self.trace(8, 125_000 * 64, hang, pp=1, graph_ops=64) for name, hang in hangs.items()})

    def peer(self) -> None:
        """128 ranks with 2,000 ops each, which is what a Flight Recorder keeps. One rank passes another size."""
        if not shutil.which("torchfrtrace"):
            self.verdict(False, "torchfrtrace is on the PATH; it comes with torch")
            return
        load = [sys.executable, "-c", "import torch.distributed.flight_recorder.fr_trace"]
        # There is no pipeline: torchfrtrace takes a batch that both sends and receives for a mismatch, and gives up.
        trace = self.trace(128, 2000, "size", pp=1)
        dumps = trace.path.with_suffix(".dumps")
        if not dumps.exists():
            write_dumps(self.args.commtrace, trace.path, dumps)
        rounds = [
            (self.commtrace("check", trace), run(["torchfrtrace", dumps, "--prefix", "rank_"], True), run(load))
            for _ in range(self.args.rounds)
        ]
        ours, theirs, loading = map(quickest, zip(*rounds, strict=True))
        print("\n| Command | Time, s | CPU time, s | Peak memory, MiB |\n|---|--:|--:|--:|")
        for arm, it in {"`check`": ours, "`torchfrtrace`": theirs, "its imports alone": loading}.items():
            print(f"| {arm} | {it.seconds:.2f} | {it.cpu_seconds:.2f} | {it.peak_mib:.0f} |")
        blamed = set(re.findall(r"Culprit rank (\d+); Error type: (\w+)", theirs.output))
        same = theirs.status == loading.status == 0 and blamed == {(str(CULPRIT), "SIZE_OR_SYNTAX_MISMATCH")}
        self.verdict(same, f"torchfrtrace blames rank {CULPRIT} for a size too: {sorted(blamed)}")
        ratio, bare = theirs.seconds / ours.seconds, (theirs.seconds - loading.seconds) / ours.seconds
        claim = f"check is {ratio:.0f} times as fast, against {LEAST_SPEED_UP}; without the imports, {bare:.0f}"
        self.verdict(ratio >= LEAST_SPEED_UP, claim)


PARTS = {part.__name__: part for part in (Bench.memory, Bench.growth, Bench.groups, Bench.graphs, Bench.peer)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=PARTS, help="run one part only")
    parser.add_argument("--short", action="store_true", help="grow from 200 ops to 2,000, and not from there to 20,000")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the traces in this folder, and use those that it has")
    parser.add_argument("--commtrace", default="commtrace", help="the executable to measure")
    parser.add_argument("--generator", type=Path, help="the example large_trace, if it has been built")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds needs a number from 1")
    if not shutil.which(args.commtrace):
        parser.error(f"found no {args.commtrace}; install it, or name it with --commtrace")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((args.keep or Path(scratch)).resolve(), args)
        bench.folder.mkdir(parents=True, exist_ok=True)
        for name, part in PARTS.items():
            if args.part in (None, name):
                print(f"\nPart {name}, on {len(os.sched_getaffinity(0))} cores: {part.__doc__}", flush=True)
                part(bench)
    return 0 if bench.passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""Every verb on every shape of trace, at one size and at ten times that, beside release 0.2.0; and torchfrtrace.

    python benchmarks/large_traces.py [--part table|peer] [--shape NAME] [--verb NAME] [--size 1|10] [--keep FOLDER]

Each build reads its own format, made from the same records, and the two take turns. What no flag names is built
with cargo, 0.2.0 from this repository's history. The larger size needs 16 GB of memory and 60 GB of disk, and the peer
part torch 2.11 or later. Times are the least of the rounds, and memory the most. Where 0.2.0 meets a limit, its
figures and the ratios are lower bounds. The exit code is 1 if a bar is missed, or if an answer is wrong.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from flight_recorder import write_dumps
from measure import Limits, Run, quickest, run
from shapes import CULPRIT, ROOT, SHAPES, Build, Shape, build_generator, cargo_build, old_source, remove

MOST_GROWTH = 12
LEAST_SPEED_UP_ON_PEER = 50


class Case(NamedTuple):
    shape: str
    size: int
    verb: str


@dataclass(frozen=True)
class Outcome:
    """What a verb has left, for the check of its answer."""

    shape: Shape
    run: Run
    written: Path
    # The build that reads both formats.
    reader: Path


class WrongAnswerError(Exception):
    pass


def require(holds: object, claim: str) -> None:
    if not holds:
        raise WrongAnswerError(f"expected {claim}")


# Each of these checks what is known beforehand, and returns what else the two builds must agree on.


def diagnosis(it: Outcome) -> object:
    report = json.loads(it.run.output)
    found = [(finding["kind"], finding["culprits"]) for finding in report["findings"]]
    require(found == ([(it.shape.fault, [CULPRIT])] if it.shape.fault else []), f"what was planted, and not {found}")
    return report["findings"][0]["site"] if found else report["ops"]


def same_trace(it: Outcome) -> object:
    return diagnosis(replace(it, run=run([it.reader, "check", "--json", it.written], limits=Limits(3600, None, ROOT))))


def same_errors(it: Outcome) -> object:
    answer = same_trace(it)
    return it.shape.fault and answer


def summary(it: Outcome) -> object:
    require(it.run.output.startswith(f"{it.shape.ranks} ranks") and "all_reduce" in it.run.output, "ranks and ops")
    return re.findall(r"(\d+) steps", it.run.output)[:1]


def no_change(it: Outcome) -> object:
    require(it.shape.fault or re.search(r"\b0\.0%", it.run.output), "no change between a trace and itself")
    return it.run.status


def op_lines(it: Outcome) -> object:
    return subprocess.check_output(["grep", "-c", '"event":"op"', it.written])


def file_a_rank(it: Outcome) -> object:
    require(len(os.listdir(it.written)) >= it.shape.ranks, "a file for each rank")
    return None


def not_empty(it: Outcome) -> object:
    require(it.written.stat().st_size > 1000, "a file of some size")
    return None


def replayed(it: Outcome) -> object:
    report = json.loads(it.run.output)
    require(report["status"] == "completed", "the replay to complete")
    return report["ops_replayed"]


@dataclass(frozen=True)
class Verb:
    arguments: str
    answer: Callable[[Outcome], object]
    form: str = "msgpack"
    applies: Callable[[Shape], object] = lambda _: True


def has_shards(shape: Shape) -> bool:
    """Each shard lists all ranks, so those of 100,000 would take 70 GB."""
    return shape.ranks <= 10_000


VERBS = {
    "check": Verb("check IN --json", diagnosis),
    "check-whole": Verb("check IN --json --whole", diagnosis),
    "show": Verb("show IN", summary),
    "compare": Verb("compare IN IN", no_change),
    "dashboard": Verb("dashboard IN -o OUT", not_empty),
    "merge": Verb("merge IN -o OUT", same_trace, "shards", has_shards),
    "merge-last": Verb("merge IN --last=200 -o OUT", same_errors),
    "minimize": Verb("minimize IN -o OUT", same_errors, applies=lambda shape: shape.fault),
    "export-jsonl": Verb("export IN --format=jsonl -o OUT", op_lines),
    "export-msgpack": Verb("export IN --format=msgpack -o OUT", same_trace),
    "export-perfetto": Verb("export IN --format=perfetto -o OUT", not_empty),
    "export-execution-trace": Verb("export IN --format=execution-trace -o OUT", file_a_rank),
    "export-pytorch": Verb("export IN --format=pytorch -o OUT", not_empty),
    "import": Verb("import IN -o OUT", same_trace, "jsonl"),
    # The preparation: the run itself, of two steps with tiny messages and a thread a rank, is taken off the time.
    "replay": Verb(
        "replay IN --backend=cpu --steps=0..2 --pace=none --scale-sizes=1/1000000 --json",
        replayed,
        applies=lambda shape: shape.ranks <= 1024,
    ),
}


class Result(NamedTuple):
    old: Run
    new: Run
    # Of what each wrote.
    old_bytes: int
    new_bytes: int

    @property
    def speed_up(self) -> float:
        return self.old.seconds / self.new.seconds


def misses(case: Case, result: Result) -> list[str]:
    """The bars that a row of the table misses."""
    speed_up, mib, cpu_seconds = 3, max(result.old.peak_mib / 3, 64), float("inf")
    match case:
        case ("mesh", 10, "check"):
            speed_up, mib = 20, 512
        case ("mesh", 10, "show" | "compare"):
            speed_up, mib = 6, 1024
        case ("hung", 10, "check"):
            cpu_seconds = 2
        case ("hung", 10, "minimize"):
            cpu_seconds = 10
        case (_, _, "export-execution-trace"):
            speed_up = 20
    bars = {
        f"the limit on {result.new.limit}": result.new.limit is None,
        f"{speed_up} times as fast": result.speed_up >= speed_up,
        f"{mib:.0f} MiB": result.new.peak_mib <= mib,
        f"{cpu_seconds} s of CPU time": result.new.cpu_seconds <= cpu_seconds,
    }
    return [bar for bar, holds in bars.items() if not holds]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]) if file.exists())


class Bench:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder, self.args, self.passed = folder, args, True
        commtrace = args.commtrace or cargo_build(ROOT, "commtrace-cli", "commtrace")
        self.new = Build(commtrace, args.generator or build_generator(), folder)

    def verdict(self, holds: bool, claim: str) -> None:
        print(f"\n{'Holds' if holds else 'FAILS'}: {claim}.", flush=True)
        self.passed &= holds

    def table(self) -> None:
        args, folder = self.args, self.folder
        commtrace = args.old_commtrace or cargo_build(old_source(folder), "commtrace-cli", "commtrace")
        old = Build(commtrace, args.old_generator or build_generator(old_source(folder)), folder)
        print("\nEach pair of figures is 0.2.0's and then this build's.\n")
        print(
            "| Shape | Size | Verb | Time, s | Speed-up | CPU time, s | Peak MiB | Read, MiB | Written, MiB | Misses |"
        )
        print("|---|--:|---|--:|--:|--:|--:|--:|--:|---|")
        results, wrong = {}, []
        for name, size in [(name, size) for name in args.shape or SHAPES for size in args.size or (1, 10)]:
            for case in [Case(name, size, verb) for verb in args.verb or VERBS]:
                if VERBS[case.verb].applies(SHAPES[name].sized(size)):
                    try:
                        results[case] = self.row(case, old)
                    except WrongAnswerError as error:
                        wrong.append(f"{case.verb} on {name} at size {size}: {error}")
                        print(f"| {name} | {size} | {case.verb} | | | | | | | the right answer |", flush=True)
            if not args.keep:
                remove(old.folder)
                remove(self.new.folder)
        self.verdict(not wrong, "\n- ".join(["both builds give the right answers", *wrong]))
        self.judge(results)

    def row(self, case: Case, old: Build) -> Result:
        shape, verb, builds = SHAPES[case.shape].sized(case.size), VERBS[case.verb], (old, self.new)
        inputs = [build.input(shape, verb.form) for build in builds]
        runs: list[list[Run]] = [[], []]
        sizes, answers = [0, 0], []
        for side in [0, 1] * self.args.rounds:
            if any(it.limit for it in runs[side]):
                continue
            cap = None if side else int(self.args.old_gib * 2**30)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                paths = {"IN": inputs[side], "OUT": Path(scratch, "out")}
                command = [builds[side].commtrace, *(paths.get(word, word) for word in verb.arguments.split())]
                result = run(command, limits=Limits(self.args.timeout, cap, self.folder))
                if not result.limit:
                    statuses = (0, 3) if shape.fault else (0,)
                    require(result.status in statuses, f"{command[0]} to succeed; it said {result.errors[-300:]!r}")
                    if not runs[side]:
                        answers.append(verb.answer(Outcome(shape, result, paths["OUT"], self.new.commtrace)))
                        sizes[side] = size_of(paths["OUT"])
                    if case.verb == "replay":
                        result = replace(result, seconds=result.seconds - json.loads(result.output)["wall_s"])
            runs[side].append(replace(result, output="", errors=""))
        require(all(answer == answers[0] for answer in answers), f"the same answer of both builds, and not {answers}")
        before, after = (replace(quickest(side), peak_mib=max(it.peak_mib for it in side)) for side in runs)
        row, bound = Result(before, after, *sizes), "> " if before.limit else ""
        cells = [
            f"{bound}{before.seconds:.2f}, {after.seconds:.2f}",
            f"{bound}{row.speed_up:.1f}" + (f" (0.2.0 ran out of {before.limit})" if before.limit else ""),
            f"{bound}{before.cpu_seconds:.2f}, {after.cpu_seconds:.2f}",
            f"{bound}{before.peak_mib:.0f}, {after.peak_mib:.0f}",
            ", ".join(f"{size_of(path) / 2**20:.1f}" for path in inputs),
            ", ".join(f"{size / 2**20:.1f}" for size in sizes) if any(sizes) else "",
            ", ".join(misses(case, row)),
        ]
        print(f"| {' | '.join(map(str, [*case, *cells]))} |", flush=True)
        return row

    def judge(self, results: dict[Case, Result]) -> None:
        held = sum(not misses(case, result) for case, result in results.items())
        self.verdict(held == len(results), f"{held} of {len(results)} rows meet their bars")
        if checks := [it.speed_up for case, it in results.items() if case.verb == "check" and case.shape != "mesh"]:
            mean = geometric_mean(checks)
            self.verdict(mean >= 8, f"check is {mean:.1f} times as fast in {len(checks)} other cases, against 8")
        merges = [it for case, it in results.items() if case.verb == "merge" and it.old_bytes and it.new_bytes]
        if merges:
            mean = geometric_mean(it.new_bytes / it.old_bytes for it in merges)
            self.verdict(mean <= 0.25, f"{len(merges)} merged files have {mean:.3f} of the bytes, against 0.25")
        growths = {
            f"{case.verb} on {case.shape}, in {what}": ratio
            for case, large in results.items()
            if case.size == 10 and (small := results.get(case._replace(size=1)))
            for what, ratio in {
                "time": large.new.seconds / small.new.seconds,
                "memory": large.new.peak_mib / small.new.peak_mib,
            }.items()
        }
        if growths:
            most = max(growths.values())
            worst = [f"{name}: {ratio:.1f}" for name, ratio in growths.items() if ratio > MOST_GROWTH or ratio == most]
            claim = f"ten times the input takes at most {most:.1f} times as much, against {MOST_GROWTH}"
            self.verdict(most <= MOST_GROWTH, "\n- ".join([claim, *worst]))

    def peer(self) -> None:
        """128 ranks with 2,000 ops each, which is what a Flight Recorder keeps. One rank passes another size."""
        if not shutil.which("torchfrtrace"):
            self.verdict(False, "torchfrtrace is on the PATH; it comes with torch")
            return
        load = [sys.executable, "-c", "import torch.distributed.flight_recorder.fr_trace"]
        # There is no pipeline: torchfrtrace takes a batch that both sends and receives for a mismatch, and gives up.
        trace = self.new.input(Shape("--ranks=128 --ops=2000 --pp=1 --hang=size"))
        dumps, check = trace.with_suffix(".dumps"), [self.new.commtrace, "check", trace, "--json"]
        if not dumps.exists():
            write_dumps(str(self.new.commtrace), trace, dumps)
        rounds = [
            (run(check), run(["torchfrtrace", dumps, "--prefix", "rank_"], True), run(load))
            for _ in range(self.args.rounds)
        ]
        ours, theirs, loading = map(quickest, zip(*rounds, strict=True))
        print("\n| Command | Time, s | CPU time, s | Peak memory, MiB |\n|---|--:|--:|--:|")
        for arm, it in {"`check`": ours, "`torchfrtrace`": theirs, "its imports alone": loading}.items():
            print(f"| {arm} | {it.seconds:.2f} | {it.cpu_seconds:.2f} | {it.peak_mib:.0f} |")
        found = [(finding["kind"], finding["culprits"]) for finding in json.loads(ours.output)["findings"]]
        self.verdict(found == [("size_mismatch", [CULPRIT])], f"check blames rank {CULPRIT} for a size: {found}")
        blamed = set(re.findall(r"Culprit rank (\d+); Error type: (\w+)", theirs.output))
        same = theirs.status == loading.status == 0 and blamed == {(str(CULPRIT), "SIZE_OR_SYNTAX_MISMATCH")}
        self.verdict(same, f"torchfrtrace blames rank {CULPRIT} for a size too: {sorted(blamed)}")
        ratio, bare = theirs.seconds / ours.seconds, (theirs.seconds - loading.seconds) / ours.seconds
        claim = f"check is {ratio:.0f} times as fast, against {LEAST_SPEED_UP_ON_PEER}; without the imports, {bare:.0f}"
        self.verdict(ratio >= LEAST_SPEED_UP_ON_PEER, claim)


PARTS = {part.__name__: part for part in (Bench.table, Bench.peer)}


def executable(name: str) -> Path:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"found no executable {name}")
    return Path(path).resolve()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=PARTS, help="run one part only; a filter implies the table")
    parser.add_argument("--shape", choices=SHAPES, nargs="+", action="extend", help="only these shapes")
    parser.add_argument("--verb", choices=VERBS, nargs="+", action="extend", help="only these verbs")
    parser.add_argument("--size", choices=(1, 10), type=int, nargs="+", action="extend", help="only this size")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=600, help="the seconds after which a command is ended")
    parser.add_argument("--old-gib", type=float, default=16, help="the cap on 0.2.0's address space")
    parser.add_argument("--keep", type=Path, help="keep inputs and 0.2.0's build in this folder, and use those there")
    parser.add_argument("--commtrace", type=executable, help="the executable to measure")
    parser.add_argument("--generator", type=executable, help="benchmarks/generator, if it has been built")
    parser.add_argument("--old-commtrace", type=executable, help="0.2.0's executable")
    parser.add_argument("--old-generator", type=executable, help="the generator, built with 0.2.0's schemas")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds needs a number from 1")
    only = args.part or ("table" if args.shape or args.verb or args.size else None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(folder, args)
        for name, part in PARTS.items():
            if only in (None, name):
                print(f"\nPart {name}, on {len(os.sched_getaffinity(0))} cores", flush=True)
                part(bench)
    return 0 if bench.passed else 1


if __name__ == "__main__":
    sys.exit(main())

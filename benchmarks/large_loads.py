"""The time that `commtrace.load` and `export --format execution-trace` take for each op, beside release 0.2.0.

    python benchmarks/large_loads.py --old VENV [--new VENV] [--shape NAME] [--only load|export] [--rounds 3]

Each venv has a build installed, and each build reads its own format. `load` is timed with one pass over every op that
reads up to five of its fields. Times are the least of the rounds, in which the builds take turns. The exit code is 1
if a bar is missed, or if the builds' results differ.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from measure import Run, quickest, run
from shapes import SHAPES, Build, build_generator, old_source, remove

LEAST_SPEED_UP = 20
# Each has about 250,000 ops, whose export takes 1 GB.
SIZES = {
    "mesh": "--ranks=128",
    "experts": "--ranks=64 --ops=4000",
    "pipeline": "--ranks=64 --ops=4000",
    "sites": "--ops=60000",
    "pair": "--ops=125000",
    "server": "--ops=32000",
}
LOAD = """
import commtrace, json, sys, time
began, used = time.perf_counter(), time.process_time()
trace, ops, total = commtrace.load(sys.argv[1]), 0, 0
for rank in trace.ranks:
    for op in rank.ops:
        ops += 1
        if op.kind == "all_reduce" and op.site:
            total += op.in_count + op.key.seq + op.rank
print(json.dumps([time.perf_counter() - began, time.process_time() - used, ops, total]))
"""


def succeed(*command: object) -> Run:
    result = run(command, merge_errors=True)
    if result.status:
        sys.exit(f"{command[0]} failed:\n{result.output}")
    return result


def load(build: Build, trace: Path) -> Run:
    """Its output is the count of ops, and a sum of their fields."""
    result = succeed(build.commtrace.with_name("python"), "-c", LOAD, trace)
    seconds, cpu_seconds, ops, total = json.loads(result.output)
    return replace(result, seconds=seconds, cpu_seconds=cpu_seconds, output=f"{ops} {total}")


def export(build: Build, trace: Path) -> Run:
    """Its output is the count of bytes written."""
    folder = build.folder / "export"
    result = succeed(build.commtrace, "export", trace, "--format=execution-trace", "-o", folder)
    size = sum(file.stat().st_size for file in folder.iterdir())
    remove(folder)
    return replace(result, output=str(size))


def measure(name: str, builds: list[Build], args: argparse.Namespace) -> bool:
    shape = replace(SHAPES[name], flags=f"{SHAPES[name].flags} {SIZES[name]}")
    traces, passed = [build.input(shape) for build in builds], True
    ops = int(load(builds[1], traces[1]).output.split()[0])
    for work in [work for work in (load, export) if args.only in (None, work.__name__)]:
        rounds = [list(map(work, builds, traces)) for _ in range(args.rounds)]
        old, new = map(quickest, zip(*rounds, strict=True))
        holds = old.output == new.output and old.seconds >= LEAST_SPEED_UP * new.seconds
        cells = [
            ", ".join(f"{it.seconds / ops * 1e6:.2f}" for it in (old, new)),
            ", ".join(f"{it.cpu_seconds / ops * 1e6:.2f}" for it in (old, new)),
            f"{old.seconds / new.seconds:.1f}{'' if holds else ' (missed)'}",
            f"{old.peak_mib:.0f}, {new.peak_mib:.0f}",
            "the same" if old.output == new.output else f"{old.output}, {new.output}",
        ]
        print(f"| {name} | {ops:,} | {work.__name__} | {' | '.join(cells)} |", flush=True)
        passed &= holds
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--old", type=Path, required=True)
    parser.add_argument("--new", type=Path, default=Path(sys.prefix))
    parser.add_argument("--generator", type=Path, help="benchmarks/generator, if it has been built")
    parser.add_argument("--old-generator", type=Path, help="the generator, built with 0.2.0's schemas")
    parser.add_argument("--shape", choices=SIZES, nargs="+", action="extend")
    parser.add_argument("--only", choices=("load", "export"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        old = Build(args.old / "bin/commtrace", args.old_generator or build_generator(old_source(folder)), folder)
        new = Build(args.new / "bin/commtrace", args.generator or build_generator(), folder)
        print("Each pair of figures is 0.2.0's and then this build's.\n")
        print("| Shape | Ops | Work | µs an op | CPU µs an op | Speed-up | Peak MiB | Results |\n" + "|---" * 8 + "|")
        verdicts = [measure(name, [old, new], args) for name in args.shape or SIZES]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())

"""The time and memory that `import` takes on torch's files, beside an older build and HolisticTraceAnalysis.

    python benchmarks/large_imports.py [--old PATH] [--peer PYTHON] [--megabytes 500] [--only NAME] [--rounds 3]

`--old` is the `commtrace` of release 0.2.0, and `--peer` a Python with HolisticTraceAnalysis. The peer's time is that
of `Trace.parse_traces` alone, without its imports, and it needs ten times a file's size in memory. Times are the least
of the rounds, in which the arms take turns. The exit code is 1 if a bar is missed, or if a build misses an op.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from foreign_files import WORLD, write_execution_trace, write_json_dump, write_pickled_dump, write_profile
from measure import Run, run

LEAST_OVER_PEER = 10
LEAST_OVER_OLD = 3
SMALL_MIB = 64
PEER = """
import json, os, sys, time
from hta.common.trace import Trace
began, used = time.perf_counter(), sum(os.times()[:4])
trace = Trace(trace_dir=sys.argv[1])
trace.parse_traces(use_memory_profiling=False)
print(json.dumps([time.perf_counter() - began, sum(os.times()[:4]) - used, len(trace.traces)]))
"""


@dataclass(frozen=True)
class Case:
    write: Callable[[Path, int, float], int]
    ranks: int = 1
    is_packed: bool = False
    is_profile: bool = False


PROFILE = Case(partial(write_profile, others=20), is_profile=True)
CASES = {
    "profile": PROFILE,
    "profile-gz": replace(PROFILE, is_packed=True),
    "profiles": replace(PROFILE, ranks=WORLD),
    "profiles-gz": replace(PROFILE, ranks=WORLD, is_packed=True),
    "profile-only-ops": replace(PROFILE, write=partial(write_profile, others=0)),
    "execution": Case(partial(write_execution_trace, others=20)),
    "execution-only-ops": Case(partial(write_execution_trace, others=0)),
    "dump-json": Case(write_json_dump),
    "dumps-pickle": Case(write_pickled_dump, ranks=WORLD),
}


def write(case: Case, folder: Path, size: float) -> int:
    """Returns how many ops the files have."""
    ops = sum(case.write(folder / f"rank{rank}.json", rank, size / case.ranks) for rank in range(case.ranks))
    if case.is_packed:
        subprocess.run(["gzip", "-r", folder], check=True)
    return ops


def run_import(commtrace: str, folder: Path, ops: int) -> Run:
    result = run([commtrace, "import", folder, "-o", folder.with_suffix(".msgpack"), "--force"], merge_errors=True)
    if result.status or not re.search(rf"\b{ops} ops", result.output.replace(",", "")):
        sys.exit(f"{commtrace} did not find {ops} ops:\n{result.output}")
    return result


def run_peer(python: str, folder: Path, ranks: int) -> Run:
    result = run([python, "-c", PEER, folder], merge_errors=True)
    if result.status:
        sys.exit(f"the peer failed:\n{result.output}")
    seconds, cpu_seconds, read = json.loads(result.output.splitlines()[-1])
    if read != ranks:
        sys.exit(f"the peer read {read} of {ranks} ranks")
    return replace(result, seconds=seconds, cpu_seconds=cpu_seconds)


def measure(name: str, folder: Path, args: argparse.Namespace) -> bool:
    """Prints a row for each arm, and says whether the bars hold."""
    case = CASES[name]
    # In a process of its own, since a child's peak starts at its parent's.
    with ProcessPoolExecutor(1) as pool:
        ops = pool.submit(write, case, folder, args.megabytes * 1e6).result()
    arms = {"new": partial(run_import, args.commtrace, folder, ops)}
    if args.old:
        arms["old"] = partial(run_import, args.old, folder, ops)
    if args.peer and case.is_profile:
        arms["peer"] = partial(run_peer, args.peer, folder, case.ranks)
    rounds = [{arm: start() for arm, start in arms.items()} for _ in range(args.rounds)]
    best = {arm: min((runs[arm] for runs in rounds), key=lambda it: it.seconds) for arm in arms}
    new, passed = best["new"], True
    for arm, it in best.items():
        ratio, is_small = it.seconds / new.seconds, new.peak_mib < max(SMALL_MIB, it.peak_mib / 3)
        bars = {"peer": ratio >= LEAST_OVER_PEER, "old": case.is_profile or (ratio >= LEAST_OVER_OLD and is_small)}
        figures = f"{it.seconds:.2f} | {it.cpu_seconds:.2f} | {it.peak_mib:.0f} | {ratio:.1f}"
        verdict = "" if bars.get(arm, True) else " (missed)"
        print(f"| {name} | {ops:,} | {arm} | {figures}{verdict} | {it.cpu_seconds / new.cpu_seconds:.1f} |", flush=True)
        passed &= not verdict
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commtrace", default="commtrace")
    parser.add_argument("--old")
    parser.add_argument("--peer")
    parser.add_argument("--megabytes", type=float, default=500, help="of all ranks' files, unpacked")
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    args, passed = parser.parse_args(), True
    print("| Files | Ops | Arm | Seconds | CPU seconds | Peak MiB | Times new | In CPU time |\n" + "|---" * 8 + "|")
    for name in args.only or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "files"
            folder.mkdir()
            passed &= measure(name, folder, args)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

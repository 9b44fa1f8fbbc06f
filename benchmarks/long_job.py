"""How long `check` takes to name the culprit of a hang, against the job's length, and what `merge --last` makes of it.

    python benchmarks/long_job.py [--ranks 8] [--ops 10000] [--hang skip|size|stall] [--last 200] [--rounds 5]

It needs commtrace, cargo to build the generator of traces, and 2 GB of disk. The jobs have 1, 10 and 100 times --ops on
each rank. Times are the least of the rounds, in which the arms take turns; `check --whole` runs once. The exit code is
1 if any reading gives other errors than the planted one, or if the longest job's tails take twice as long as the
shortest's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import Run, quickest, run
from shapes import CULPRIT, FINDINGS, build_generator

LENGTHS = (1, 10, 100)
MOST_GROWTH = 2
FORMS = ("folder", "file")


def write_job(folder: Path, ops: int, args: argparse.Namespace) -> dict[str, Path]:
    paths = {"folder": folder / f"{ops}", "file": folder / f"{ops}.msgpack"}
    flags = [f"--ranks={args.ranks}", f"--ops={ops}", "--tp=2", "--pp=1", f"--hang={args.hang}", f"--culprit={CULPRIT}"]
    subprocess.run([args.generator or build_generator(), *flags, "--shards", paths["folder"]], check=True)
    subprocess.run([args.commtrace, "merge", paths["folder"], "-o", paths["file"]], check=True, capture_output=True)
    return paths


def errors(result: Run) -> list[tuple[object, ...]]:
    findings = json.loads(result.output)["findings"]
    return [(it["kind"], it["culprits"], it["site"], it["key"]) for it in findings if it["severity"] == "error"]


def measure(folder: Path, args: argparse.Namespace) -> bool:
    def check(path: Path, *flags: str) -> Run:
        # Its notes go to standard error, which would break up the table.
        return run(["sh", "-c", 'exec "$@" 2>/dev/null', "sh", args.commtrace, "check", "--json", path, *flags])

    jobs = {length: write_job(folder, length * args.ops, args) for length in LENGTHS}
    tails: dict[tuple[int, str], list[Run]] = {(length, form): [] for length in LENGTHS for form in FORMS}
    for length, form in [*tails] * args.rounds:
        tails[length, form].append(check(jobs[length][form]))

    print("| Ops a rank | Form | MiB | `check`, ms | Peak MiB | `check --whole`, ms | Peak MiB | Ratio ", end="")
    print(f"| `merge --last {args.last}`, KiB |\n|--:|---|--:|--:|--:|--:|--:|--:|--:|")
    agree = True
    for (length, form), runs in tails.items():
        path, small = jobs[length][form], folder / "small.msgpack"
        merge = [args.commtrace, "merge", path, "--last", str(args.last), "-o", small, "--force"]
        subprocess.run(merge, check=True, capture_output=True)
        tail, whole = quickest(runs), check(path, "--whole")
        agree &= errors(tail) == errors(whole) == errors(check(small))
        agree &= [error[:2] for error in errors(whole)] == [(kind, [CULPRIT]) for kind in FINDINGS[args.hang]]
        size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        print(f"| {length * args.ops:,} | {form} | {size / 2**20:.0f} ", end="")
        print("".join(f"| {1000 * it.seconds:,.0f} | {it.peak_mib:,.0f} " for it in (tail, whole)), end="")
        print(f"| {whole.seconds / tail.seconds:.0f} | {small.stat().st_size / 1024:.0f} |", flush=True)

    least = {arm: quickest(runs).seconds for arm, runs in tails.items()}
    growth = {form: least[LENGTHS[-1], form] / least[LENGTHS[0], form] for form in FORMS}
    print(f"\nTails, whole traces and excerpts {'all give' if agree else 'DO NOT all give'} the planted error.")
    for form, ratio in growth.items():
        print(f"A {form} of {LENGTHS[-1]} times the ops takes {ratio:.2f} times as long, against {MOST_GROWTH}.")
    return agree and max(growth.values()) <= MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8, help="an even number, at least 6")
    parser.add_argument("--ops", type=int, default=10_000, help="on each rank of the shortest job")
    parser.add_argument("--hang", choices=[hang for hang in FINDINGS if hang], default="skip")
    parser.add_argument("--last", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--commtrace", default="commtrace", help="the executable")
    parser.add_argument("--generator", type=Path, help="benchmarks/generator, if it has been built")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="commtrace-long-job-") as folder:
        return 0 if measure(Path(folder), args) else 1


if __name__ == "__main__":
    sys.exit(main())

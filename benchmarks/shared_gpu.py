"""Ranks that share a GPU as threads, against the same ranks as processes.

    python benchmarks/shared_gpu.py [--ranks 8] [--rounds 1]

It needs a GPU and commtrace. Both arms replay the same trace on the first GPU: at each size, steps of back-to-back
all-reduces with a sync after each step. An op's time is the median step over its number of ops, without the first step
at each size, so start-up is left out. The exit code is 1 unless threads are 100 times faster up to 1 KiB.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20]
SMALL, BAR = 1 << 10, 100
STEPS, OPS = 4, 8


def write_trace(path: Path, ranks: int) -> None:
    lines: list[dict[str, object]] = [{"event": "group", "pg_id": 0, "ranks": list(range(ranks))}]
    for rank in range(ranks):
        seq, op = itertools.count(1), {"event": "op", "rank": rank, "kind": "all_reduce", "dtype": "float32"}
        lines.append({"event": "step", "rank": rank})
        for size, _ in itertools.product(SIZES, range(STEPS)):
            lines += [op | {"key": [next(seq), False, 0], "in_count": size // 4} for _ in range(OPS)]
            lines += [{"event": "host_sync", "rank": rank}, {"event": "step", "rank": rank}]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    samples: dict[tuple[str, int], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        trace, run = Path(folder, "trace.jsonl"), Path(folder, "run.msgpack")
        write_trace(trace, args.ranks)
        for how in ["threads", "processes"] * args.rounds:
            command = ["replay", trace, "--backend", "nccl", "--share-gpu", how, "--json", "-o", run, "--force"]
            began = time.monotonic()
            result = json.loads(subprocess.check_output(command, env=env))
            print(f"{how}: {args.ranks} ranks in {result['processes']} on {result['hardware'][0]}", end="")
            print(
                f", NCCL {result['nccl_version']}, {time.monotonic() - began - result['wall_s']:.1f} s besides the ops"
            )
            steps = json.loads(subprocess.check_output(["commtrace", "show", run, "--json"]))["ranks"][0]["step_times"]
            for number, size in enumerate(SIZES):
                samples[how, size] += [it["step_ms"] * 1e3 / OPS for it in steps[number * STEPS :][1:STEPS]]

    print("\n| Bytes | Processes, µs an op | Threads | Times faster |\n|--:|--:|--:|--:|")
    holds = True
    for size in SIZES:
        processes, threads = (statistics.median(samples[how, size]) for how in ("processes", "threads"))
        print(f"| {size:,} | {processes:,.0f} | {threads:,.0f} | {processes / threads:,.0f} |")
        holds &= size > SMALL or processes >= BAR * threads
    print("\nThreads are", "at least" if holds else "NOT", f"{BAR} times faster for small ops.")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())

"""Whether `replay --find-slow` names a host whose link is limited to a quarter, and nobody among equal hosts.

    python benchmarks/find_slow.py [--library gloo|nccl] [--tries 20] [--rigs 1] [--mbits 400] [--trace FILE]

A rig is four hosts, made of namespaces on one bridge, so it needs `ip`, `tc` and user namespaces. On nccl all hosts
share the first GPU. Without a trace, the job has a 4 MiB all-reduce. The exit code is 1 if a search names wrong hosts.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from programs import Program
from slow_hosts import Allocation, allocation

HOSTS, LIMITED = 4, 2


def search(rig: Allocation, trace: Path, label: str, expected: list[str]) -> str:
    """Print a search's figures. Return its verdict, or `wrong`."""
    began = time.monotonic()
    report = rig.search(trace, "--hang-timeout", 20)
    times = " ".join(f"{trial['ms']:.0f}" if trial["ms"] else trial["result"] for trial in report["trials"])
    print(
        f"{label}: {report['verdict']} {report['slow_hosts']} {report['slow_links']} in {report['rounds']} rounds and "
        f"{time.monotonic() - began:.1f} s; ms of each trial: {times}",
        flush=True,
    )
    return str(report["verdict"]) if (report["slow_hosts"], report["slow_links"]) == (expected, []) else "wrong"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--library", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--tries", type=int, default=20, help="searches among equal hosts")
    parser.add_argument("--rigs", type=int, default=1, help="how many of those run at once")
    parser.add_argument("--mbits", type=int, default=400, help="what a sound host can send in a second")
    parser.add_argument("--trace", type=Path)
    args = parser.parse_args()
    env = {name: value for name, value in os.environ.items() if name == "COMMTRACE_NCCL"}
    with tempfile.TemporaryDirectory() as folder:
        program = Program(HOSTS)
        program.everywhere("all_reduce", 1 << 20)
        trace = args.trace.resolve() if args.trace else program.save(Path(folder))
        with allocation(HOSTS, args.library, env) as rig:
            rig.limit([args.mbits // 4 if host == LIMITED else args.mbits for host in range(HOSTS)])
            limited = search(rig, trace, "one at a quarter", [rig.hosts[LIMITED].name])

        def among_equals(first: int) -> list[str]:
            with allocation(HOSTS, args.library, env) as rig:
                rig.limit([args.mbits] * HOSTS)
                return [search(rig, trace, f"equal, try {at + 1}", []) for at in range(first, args.tries, args.rigs)]

        with ThreadPoolExecutor(args.rigs) as pool:
            equal = Counter(verdict for verdicts in pool.map(among_equals, range(args.rigs)) for verdict in verdicts)
    print(f"the limited host: {limited}; equal hosts: {dict(equal)}")
    return int(limited != "named" or "wrong" in equal)


if __name__ == "__main__":
    sys.exit(main())

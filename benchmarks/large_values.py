"""How `check` and `compare --data` grow with a trace that has values, where they are sound and where they are not.

    python benchmarks/large_values.py [--commtrace FILE] [--shape NAME] [--ops 100000] [--rounds 3]

Each shape is written with about that many ops, and with ten times as many. Times are the least of the rounds. The exit
code is 1 if a verdict is wrong, or if the larger trace takes over twice the CPU time for each op.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import Limits, quickest, run

Record = dict[str, object]
OPS_IN_A_STEP = 10
MOST_GROWTH = 20
PATIENCE_S = 60


def op(rank: int, seq: int, kind: str, sides: Record, count: int = 4, **fields: object) -> Iterator[Record]:
    key = [seq, kind != "all_reduce", 0]
    counts = {"in_count": 0 if kind == "recv" else count, "out_count": 0 if kind == "send" else count}
    yield {"event": "op", "rank": rank, "key": key, "kind": kind, "dtype": "float32", **counts, **fields}
    yield {"event": "data", "rank": rank, "key": key, **sides}


def all_reduce(rank: int, seq: int, nan: int = 0, flip: bool = False, count: int = 4) -> Iterator[Record]:
    """Its NaNs come from rank 0."""
    sides: Record = {
        "input": {"hash": seq + rank, "nan": 0 if rank else nan},
        "output": {"hash": seq + flip, "nan": nan},
    }
    return op(rank, seq, "all_reduce", sides, count, in_addr=4096, site="train.py:1")


def world(ranks: int) -> Record:
    return {"event": "group", "pg_id": 0, "ranks": list(range(ranks))}


def training(ops: int, ranks: int, call: Callable[[int, int], Iterator[Record]] = all_reduce) -> Iterator[Record]:
    yield world(ranks)
    for rank in range(ranks):
        for seq in range(1, ops // ranks + 1):
            yield from call(rank, seq)
            if seq % OPS_IN_A_STEP == 0:
                yield {"event": "update", "rank": rank, "number": seq // OPS_IN_A_STEP}
                yield {"event": "step", "rank": rank}


def flips(ops: int) -> Iterator[Record]:
    """One rank gets every hundredth output wrong."""
    return training(ops, 4, lambda rank, seq: all_reduce(rank, seq, flip=rank == 1 and seq % 100 == 0))


def padding(ops: int) -> Iterator[Record]:
    """In every other step, an op of a new size has NaNs that do no harm."""
    period = 2 * OPS_IN_A_STEP
    return training(ops, 2, lambda rank, seq: all_reduce(rank, seq, nan=int(seq % period == 1), count=seq))


def star(ops: int) -> Iterator[Record]:
    """In each step rank 0 sends to each of the others, and in the last it sends NaNs. The ranks are what grows."""
    steps = 20
    ranks = ops // steps // 2
    yield world(ranks)
    for step in range(steps):
        values = {"hash": step, "nan": int(step == steps - 1)}
        for peer in range(1, ranks):
            yield from op(0, step * (ranks - 1) + peer, "send", {"input": values}, peer=peer)
            yield from op(peer, step + 1, "recv", {"output": values}, peer=0)
            yield {"event": "step", "rank": peer}
        yield {"event": "step", "rank": 0}


# With the kind and the culprits of each finding.
SHAPES: dict[str, tuple[Callable[[int], Iterator[Record]], list[tuple[str, list[int]]]]] = {
    "sound-8": (lambda ops: training(ops, 8), []),
    "sound-1000": (lambda ops: training(ops, 1000), []),
    "flips": (flips, [("data_mismatch", [1])]),
    "padding": (padding, [("non_finite", [0])]),
    "star": (star, [("non_finite", [0])]),
}


def write(commtrace: Path, records: Iterator[Record], trace: Path) -> Path:
    lines = trace.with_suffix(".jsonl")
    with lines.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    subprocess.run([commtrace, "import", lines, "-o", trace], check=True, capture_output=True)
    lines.unlink()
    return trace


def measure(name: str, folder: Path, args: argparse.Namespace) -> bool:
    (records, expected), limits, passed = SHAPES[name], Limits(PATIENCE_S, None, folder), True
    traces = [write(args.commtrace, records(size * args.ops), folder / f"{name}-{size}.msgpack") for size in (1, 10)]
    for verb in ("check", "compare"):
        commands = [
            [args.commtrace, verb, it, *([it, "--data"] if verb == "compare" else []), "--json"] for it in traces
        ]
        small, large = (quickest([run(it, limits=limits) for _ in range(args.rounds)]) for it in commands)
        growth, result = large.cpu_seconds / small.cpu_seconds, json.loads(large.output or "{}")
        found = [(it["kind"], it["culprits"]) for it in result.get("findings", [])]
        is_right = bool(result) and (found == expected if verb == "check" else result["first_difference"] is None)
        cells = [
            f"{small.seconds:.2f}, {large.seconds:.2f}{' (cut off)' if large.limit else ''}",
            f"{growth:.1f}",
            f"{large.peak_mib:.0f}",
            "right" if is_right else f"wrong: {found}",
        ]
        print(f"| {name} | {verb} | {' | '.join(cells)} |", flush=True)
        passed &= is_right and growth <= MOST_GROWTH
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--commtrace", type=Path, default=Path(sys.executable).with_name("commtrace"))
    parser.add_argument("--shape", choices=SHAPES, nargs="+", action="extend")
    parser.add_argument("--ops", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Shape | Verb | Seconds | Growth in CPU time | Peak MiB | Result |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [measure(name, Path(folder), args) for name in args.shape or SHAPES]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())

"""A long soak ends clean, with flat memory.

    python benchmarks/soak.py [--backend cpu|nccl|torch] [--rounds N] [--ranks 8] [REPLAY OPTION...]

It needs commtrace, and for nccl a GPU. It soaks a layer of experts with --vary-splits: 10,000 rounds on cpu, and else
1,000. Meanwhile it samples what the replay and its workers hold, and compares the median of the soak's second fifth
with that of its last. The exit code is 1 unless every round is clean and nothing has grown by more than 1%, or by 1 MiB
or 8 files or mappings if that is more.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MIB = 1 << 20
MOST_GROWTH = 0.01
# By what is sampled: its unit, and the growth that is noise however little is held.
MEASURES = {
    "Host memory, MiB": (MIB, MIB),
    "GPU memory, MiB": (MIB, MIB),
    "Temporary files, MiB": (MIB, MIB),
    "Open files": (1, 8),
    "Memory mappings": (1, 8),
}
PAUSE_S = 0.1
FEWEST_SAMPLES = 3

Line = dict[str, Any]


def layer(rank: int, ranks: int) -> Iterator[Line]:
    """Attention's all-reduce, a dispatch and a combine, a message round a ring, and a sharded weight's two ops."""
    ops = [
        ("all_reduce", 8192, 8192),
        ("all_to_all", 1024 * ranks, 1024 * ranks),
        ("all_to_all", 1024 * ranks, 1024 * ranks),
        ("all_gather", 1024, 1024 * ranks),
        ("reduce_scatter", 1024 * ranks, 1024),
    ]
    op = {"event": "op", "rank": rank, "dtype": "bfloat16"}
    for seq, (kind, in_count, out_count) in enumerate(ops, 1):
        key, is_async = [seq, False, 0], kind == "all_to_all"
        yield op | {"key": key, "kind": kind, "in_count": in_count, "out_count": out_count, "async": is_async}
        if is_async:
            yield {"event": "wait", "rank": rank, "key": key}
    message = op | {"key": [1, True, 0], "async": True}
    yield message | {"kind": "send", "in_count": 2048, "out_count": 0, "peer": (rank + 1) % ranks}
    yield message | {"kind": "recv", "in_count": 0, "out_count": 2048, "peer": (rank - 1) % ranks}
    yield {"event": "wait", "rank": rank, "key": [1, True, 0]}


def write_trace(path: Path, ranks: int) -> None:
    lines: list[Line] = [{"event": "group", "pg_id": 0, "ranks": list(range(ranks))}]
    lines += [line for rank in range(ranks) for line in layer(rank, ranks)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def family(root: int) -> list[Path]:
    """The folders in /proc of a process and its children."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if str(root) in (stat.parent.name, stat.read_text().rpartition(")")[2].split()[1]):
                found.append(stat.parent)
    return found


def sample(pid: int, scratch: Path, on_gpu: bool) -> dict[str, int]:
    """Host memory is all that no file backs. Raises OSError if a process or a file goes meanwhile."""
    processes = family(pid)
    statuses = "".join((process / "status").read_text() for process in processes)
    held = {
        "Host memory, MiB": 1024 * sum(map(int, re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", statuses, re.M))),
        "Temporary files, MiB": sum(path.stat().st_size for path in scratch.rglob("*")),
        "Open files": sum(len(os.listdir(process / "fd")) for process in processes),
        "Memory mappings": sum((process / "maps").read_bytes().count(b"\n") for process in processes),
    }
    if on_gpu:
        used = subprocess.check_output(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"])
        held["GPU memory, MiB"] = MIB * sum(map(int, used.split()))
    return held


def end_of(trace: Path) -> float:
    """When a trace's last rank ended, as `time.time` has it."""
    lines = subprocess.check_output(["commtrace", "export", trace, "--format", "jsonl", "-o", "-"]).splitlines()
    return float(max(line["t_ns"] for line in map(json.loads, lines) if line["event"] == "end") / 1e9)


def is_flat(samples: list[tuple[float, dict[str, int]]], began: float, ended: float) -> bool:
    early, late = (
        [held for at, held in samples if fifth <= 5 * (at - began) / (ended - began) < fifth + 1] for fifth in (1, 4)
    )
    if min(len(early), len(late)) < FEWEST_SAMPLES:
        print("The soak was too short to sample; raise --rounds.")
        return False
    print("\n| Held | Second fifth | Last fifth | Ratio |\n|---|--:|--:|--:|")
    grown = []
    for name, (unit, noise) in MEASURES.items():
        if name in early[0]:
            before, after = (statistics.median(held[name] for held in part) for part in (early, late))
            print(f"| {name} | {before / unit:,.2f} | {after / unit:,.2f} | {after / max(before, 1):.3f} |")
            grown += [name] * (after - before > max(noise, MOST_GROWTH * before))
    print(f"\nNOT flat: {'; '.join(grown)}." if grown else "\nAll is flat.")
    return not grown


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=("cpu", "nccl", "torch"), default="cpu")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--ranks", type=int, default=8)
    args, options = parser.parse_known_args()
    rounds, samples = args.rounds or (10_000 if args.backend == "cpu" else 1_000), []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        trace, last, scratch = (Path(folder, name) for name in ("trace.jsonl", "last.msgpack", "scratch"))
        write_trace(trace, args.ranks)
        scratch.mkdir()
        command = ["replay", str(trace), "--backend", args.backend, "--soak", str(rounds), "--vary-splits", "--json"]
        env = os.environ | {"TMPDIR": str(scratch)}
        with subprocess.Popen([*command, "-o", str(last), *options], stdout=output, env=env) as process:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    held = sample(process.pid, scratch, args.backend == "nccl")
                    samples.append((time.time(), held))
                time.sleep(PAUSE_S)
        output.seek(0)
        if process.returncode:
            sys.exit(f"the soak ended with exit code {process.returncode}:\n{output.read().decode()}")
        result, ended = json.load(output), end_of(last)

    soak, bandwidth = result["soak"], result["soak"]["bandwidth"]
    shared = f" as {result['share_gpu']}" if result["share_gpu"] else ""
    print(f"{args.backend}: {args.ranks} ranks{shared} on {', '.join(result['hardware'])}, seed {soak['seed']}")
    print(f"{soak['rounds']:,} clean rounds and {result['ops_replayed']:,} ops in {soak['elapsed_s']:.1f} s")
    if bandwidth["drift"] is not None:
        print(f"{bandwidth['gb_per_s']:.3g} GB/s, with a drift of {bandwidth['drift']:+.1%}")
    # The first window ends after start-up.
    began = ended - soak["elapsed_s"] + bandwidth["windows"][0]["end_s"]
    return 0 if soak["rounds"] == rounds and result["verified"] and is_flat(samples, began, ended) else 1


if __name__ == "__main__":
    sys.exit(main())

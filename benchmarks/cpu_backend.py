"""The `cpu` backend beside real gloo, and with far more ranks than cores.

    python benchmarks/cpu_backend.py [--part gloo|crowd] [--ranks 2,4,8] [--kinds all_reduce,send] [--pairs 3]

It needs torch and commtrace. In the gloo part, gloo's ranks and a replay take turns at the same run of sync ops, and
each figure is the median of its bursts. gloo is called below torch.distributed's Python wrappers, runs under both the
normal scheduler and SCHED_BATCH, and gets its better time. The exit code is 1 if a part fails.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

SIZES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "64 MiB": 64 << 20}
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send")
KINDS += ("all_reduce:bfloat16", "all_reduce:float16")
BURSTS = 3
CROWD = 256
# A rank that spins is busy for as long as it waits, so a crowd that does would keep both cores full.
BUSIEST_SLEEPERS = 0.25
# A rank has to sleep once for its gap and once for its op.
MOST_SWITCHES = 3

Line = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A burst of ops. As in nccl-tests, the size is the larger of input and output, and at least an element a rank."""

    kind: str
    dtype: str
    size: int
    ranks: int

    @property
    def ops(self) -> int:
        return max(1, min(200, (32 << 20) // self.size) // self.ranks)

    @property
    def counts(self) -> tuple[int, int]:
        whole = self.size // getattr(torch, self.dtype).itemsize
        share = max(1, whole // self.ranks)
        total = share * self.ranks
        divided = {"all_gather": (share, total), "reduce_scatter": (total, share), "all_to_all": (total, total)}
        return divided.get(self.kind, (whole, whole))

    def on_gloo(self, group: Any, rank: int) -> Callable[[], Any]:
        source, target = (torch.zeros(count, dtype=getattr(torch, self.dtype)) for count in self.counts)
        pass_on = group.recv if rank % 2 else group.send
        return {
            "all_reduce": lambda: group.allreduce([source]),
            "all_gather": lambda: group._allgather_base(target, source),
            "reduce_scatter": lambda: group._reduce_scatter_base(target, source),
            "all_to_all": lambda: group.alltoall_base(target, source, [], []),
            "broadcast": lambda: group.broadcast([source]),
            "send": lambda: pass_on([source], rank ^ 1, 0),
        }[self.kind]

    def line(self, rank: int, seq: int) -> Line:
        op: Line = {"event": "op", "rank": rank, "key": [seq, self.kind == "send", 0], "kind": self.kind}
        op |= {"dtype": self.dtype, "in_count": self.counts[0], "out_count": self.counts[1]}
        if self.kind == "send":
            op |= {"kind": "recv", "in_count": 0} if rank % 2 else {"out_count": 0}
            op["peer"] = rank ^ 1
        return op | {"in_place": self.kind in ("all_reduce", "broadcast")}

    def save(self, path: Path, steps: int, ops: int, gap_ms: float = 0) -> Path:
        lines: list[Line] = [{"event": "group", "pg_id": 0, "ranks": list(range(self.ranks)), "backend": "gloo"}]
        for rank in range(self.ranks):
            for step in range(steps):
                now = {"rank": rank, "t_ns": round((step + 1) * gap_ms * 1e6)}
                for index in range(ops):
                    lines += [self.line(rank, step * ops + index + 1) | now, {"event": "return", **now}]
                lines.append({"event": "step", **now})
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path


def serve(rank: int, ranks: int, policy: int, store: Path, pipe: Connection) -> None:
    """One of gloo's ranks. For each case that it is sent, it answers with the seconds that each burst took."""
    os.sched_setscheduler(0, policy, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=ranks)
    while case := pipe.recv():
        launch, bursts = case.on_gloo(dist.group.WORLD, rank), []
        launch().wait()
        for _ in range(BURSTS):
            began = time.perf_counter()
            for _ in range(case.ops):
                launch().wait()
            bursts.append(time.perf_counter() - began)
        pipe.send(bursts)
    dist.destroy_process_group()


@contextlib.contextmanager
def gloo(ranks: int, policy: int, folder: Path) -> Iterator[Callable[[Case], float]]:
    """Gives a function that times an op, in seconds."""
    context, store = multiprocessing.get_context("fork"), folder / f"store-{ranks}-{policy}"
    pipes = [context.Pipe() for _ in range(ranks)]
    workers = [context.Process(target=serve, args=(at, ranks, policy, store, pipes[at][1])) for at in range(ranks)]

    def measure(case: Case) -> float:
        for pipe, _ in pipes:
            pipe.send(case)
        return float(statistics.median(statistics.median(pipe.recv()) for pipe, _ in pipes) / case.ops)

    for worker in workers:
        worker.start()
    try:
        yield measure
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def replay(trace: Path, *options: str) -> Line:
    command = ["replay", str(trace), "--backend", "cpu", "--json", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"the replay failed:\n{result.stderr}{result.stdout}")
    return dict(json.loads(result.stdout))


def beside_gloo(args: argparse.Namespace, folder: Path) -> bool:
    print("\nµs an op on `cpu`, and how many times that gloo takes\n")
    print(f"| Ranks | Op | {' | '.join(SIZES)} |\n|--:|---{'|--:' * len(SIZES)}|")
    ratios = []
    for ranks in args.ranks:
        with gloo(ranks, os.SCHED_OTHER, folder) as normal, gloo(ranks, os.SCHED_BATCH, folder) as batch:
            for name in args.kinds:
                kind, _, dtype = name.partition(":")
                cells = []
                for size in SIZES.values():
                    case = Case(kind, dtype or "float32", size, ranks)
                    trace = case.save(folder / "trace.jsonl", BURSTS + 1, case.ops)
                    turns = [
                        (normal(case), batch(case), replay(trace, "--pace", "none")["step_ms"] / 1e3 / case.ops)
                        for _ in range(args.pairs)
                    ]
                    *theirs, ours = map(statistics.median, zip(*turns, strict=True))
                    ratios.append(min(theirs) / ours)
                    cells.append(f"{ours * 1e6:,.0f} ({ratios[-1]:.1f}x)")
                print(f"| {ranks} | {name} | {' | '.join(cells)} |", flush=True)
    print(f"\nAt worst gloo takes {min(ratios):.2f} times as long, so `cpu` is", end=" ")
    print("at least as fast." if min(ratios) >= 1 else "NOT as fast.")
    return min(ratios) >= 1


def usage(pid: int) -> tuple[float, float, int]:
    """The time, and the CPU seconds and context switches of all of a process's threads so far."""
    threads = [path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return time.perf_counter(), sum(int(it[0]) for it in threads) / 1e9, sum(int(it[2]) for it in threads)


def watch(trace: Path) -> tuple[float, float, float]:
    """A replay's seconds a step, and its CPU seconds and context switches a second, once all its ranks are running."""
    command = ["replay", str(trace), "--backend", "cpu", "--json", "--repeat", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while len(os.listdir(f"/proc/{process.pid}/task")) < CROWD:
            if process.poll() is not None:
                sys.exit(f"the replay failed:\n{process.communicate()[1]}")
            time.sleep(0.05)
        time.sleep(0.3)
        before = usage(process.pid)
        time.sleep(1.5)
        wall, cpu, switches = (later - earlier for earlier, later in zip(before, usage(process.pid), strict=True))
        process.send_signal(signal.SIGINT)
        return json.loads(process.communicate()[0])["step_ms"] / 1e3, cpu / wall, switches / wall


def crowd(folder: Path) -> bool:
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    print(f"\n{CROWD} ranks on {len(cores)} cores, with one op a step\n")
    print("| Op | Gap, ms | Wall, ms a step | CPU, ms a step | CPU / wall | Context switches a rank and step |")
    print("|---" + "|--:" * 5 + "|")
    passed = True
    rows = [("all_reduce", "8 B", 0), ("all_reduce", "1 MiB", 0), ("all_to_all", "64 KiB", 0), ("send", "8 B", 0)]
    for kind, size, gap_ms in [*rows, ("all_reduce", "8 B", 20), ("all_reduce", "8 B", 100)]:
        step, busy, rate = watch(Case(kind, "float32", SIZES[size], CROWD).save(folder / "crowd.jsonl", 50, 1, gap_ms))
        switches = rate * step / CROWD
        print(
            f"| {kind}, {size} | {gap_ms} | {step * 1e3:.2f} | {busy * step * 1e3:.2f} | {busy:.0%} | {switches:.1f} |"
        )
        passed &= switches <= MOST_SWITCHES and (not gap_ms or busy <= BUSIEST_SLEEPERS)
    print("\nIt holds" if passed else "\nIt does NOT hold", end=" ")
    print(f"that a rank is switched at most {MOST_SWITCHES} times a step,", end=" ")
    print(f"and that with gaps all ranks take at most {BUSIEST_SLEEPERS:.0%} of one core.")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=("gloo", "crowd"), help="run one part only")
    parser.add_argument("--ranks", type=lambda text: [int(it) for it in text.split(",")], default=[2, 4, 8])
    parser.add_argument("--kinds", type=lambda text: text.split(","), default=KINDS)
    parser.add_argument("--pairs", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"there is no op {unknown.pop()}; there are {', '.join(KINDS)}")
    if any(ranks < 2 or ranks % 2 for ranks in args.ranks):
        parser.error("--ranks needs even numbers, since ranks send to each other in pairs")
    with tempfile.TemporaryDirectory() as scratch:
        passed = args.part == "crowd" or beside_gloo(args, Path(scratch))
        passed &= args.part == "gloo" or crowd(Path(scratch))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""What the replayer adds to an op: back-to-back all-reduces beside a bare NCCL loop and a torch.distributed loop.

    python benchmarks/all_reduce.py [--ranks 2] [--ops 32] [--rounds 9] [--samples FILE]

It needs a GPU, nvcc, torch and commtrace. All arms load torch's NCCL and do the same at each size: two ops to warm up,
a sync, the timed ops in place on one stream, and a sync. They take turns for some rounds, each of which gives two
samples a size on rank 0. The two arms that are not judged, torch and --time-every-op, run in the first round only.

An op's time is the median of the samples. The time to enqueue one is their least, because a shared host runs each
burst at one of two speeds, some 40% apart, and a median falls on either. The median is printed too.
The exit code is 1 if the replay is more than 5% or 2 µs behind the bare loop.
"""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]
# The timed ops are enqueued in a third of a millisecond, so one sample says little. Each process takes several.
PASSES = 2
WARM_UP = 2
# The time to enqueue is the median of the means over this many ops, so that work done only every few ops counts too.
WINDOW = 8

# Samples: a size and, in µs, the time an op takes and the host's time to enqueue one.
Times = list[tuple[int, float, float]]


def times_from(starts_us: list[float], end_us: float) -> tuple[float, float]:
    gaps = [(after - before) / WINDOW for before, after in zip(starts_us, starts_us[WINDOW:], strict=False)]
    return (end_us - starts_us[0]) / len(starts_us), statistics.median(gaps)


def torch_rank(rank: int, ranks: int, store: str, ops: int) -> None:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=ranks)
    for size in SIZES * PASSES:
        tensor = torch.zeros(size // 4, device="cuda")
        for count in (WARM_UP, ops):
            starts = []
            for _ in range(count):
                starts.append(time.perf_counter_ns() / 1e3)
                dist.all_reduce(tensor)
            torch.cuda.synchronize()
        print(size, *times_from(starts, time.perf_counter_ns() / 1e3))
    dist.destroy_process_group()


class Arms:
    def __init__(self, folder: Path, ranks: int, ops: int) -> None:
        self.folder, self.ranks, self.ops = folder, ranks, ops
        self.names = (str(folder / f"meet{number}") for number in itertools.count())
        spec = importlib.util.find_spec("nvidia.nccl")
        if spec is None or not spec.submodule_search_locations:
            sys.exit("found no NCCL among pip's packages; install torch with CUDA")
        nccl = Path(next(iter(spec.submodule_search_locations)))
        self.library = nccl / "lib" / "libnccl.so.2"
        self.gpus = subprocess.check_output(
            ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True
        ).splitlines()
        source = Path(__file__).with_name("bare_all_reduce.cc")
        linking = ["-Xlinker", str(self.library), "-Xlinker", f"-rpath={self.library.parent}"]
        subprocess.run(["nvcc", "-O2", f"-I{nccl}/include", source, "-o", folder / "bare", *linking], check=True)
        self._write_trace()

    def bare(self) -> Times:
        return self._spawn([str(self.folder / "bare")], [str(size) for size in SIZES * PASSES])

    def torch(self) -> Times:
        return self._spawn([sys.executable, __file__, "--torch-rank"], [])

    def replay(self, *options: str) -> Times:
        run = self.folder / "run.msgpack"
        replay = ["replay", self.folder / "trace.jsonl", "--nccl", self.library, "-o", run, "--force", *options]
        subprocess.run([*replay, "--share-gpu", "processes"], check=True, stdout=subprocess.DEVNULL)
        text = subprocess.check_output(["commtrace", "export", run, "--format", "jsonl", "-o", "-"])
        calls = [line for line in map(json.loads, text.splitlines()) if line.get("rank") == 0 and "t_ns" in line]
        times, starts, size = [], [], 0
        for line, following in itertools.pairwise(calls):
            if line["event"] == "op":
                starts.append((line["t_ns"] - calls[0]["t_ns"]) / 1e3)
                size = line["in_count"] * 4
            elif line["event"] == "host_sync" and starts:
                if len(starts) > WARM_UP:
                    times.append((size, *times_from(starts, (following["t_ns"] - calls[0]["t_ns"]) / 1e3)))
                starts = []
        return times

    def _write_trace(self) -> None:
        lines: list[dict[str, object]] = [{"event": "group", "pg_id": 0, "ranks": list(range(self.ranks))}]
        for rank in range(self.ranks):
            seq = itertools.count(1)
            for size, count in itertools.product(SIZES * PASSES, (WARM_UP, self.ops)):
                op = {"event": "op", "rank": rank, "kind": "all_reduce", "dtype": "float32", "in_place": True}
                lines += [op | {"key": [next(seq), False, 0], "in_count": size // 4} for _ in range(count)]
                lines.append({"event": "host_sync", "rank": rank})
        (self.folder / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def _spawn(self, command: list[str], more: list[str]) -> Times:
        meet, processes = next(self.names), []
        for rank in range(self.ranks):
            env = {"NCCL_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "32"} | dict(os.environ)
            if self.ranks > len(self.gpus):
                env |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
            arguments = [*command, str(rank), str(self.ranks), meet, str(self.ops), *more]
            processes.append(subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, text=True))
        outputs = [process.communicate()[0] for process in processes]
        if any(process.returncode for process in processes):
            sys.exit(f"{command[0]} failed")
        rows = (line.split() for line in outputs[0].splitlines() if line[:1].isdigit())
        return [(int(size), float(total), float(host)) for size, total, host in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--ops", type=int, default=32, help="timed ops at each size")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--samples", type=Path, help="save every sample in this file, as JSON")
    parser.add_argument("--torch-rank", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.torch_rank:
        rank, ranks, store, ops = args.torch_rank
        torch_rank(int(rank), int(ranks), store, int(ops))
        return 0

    with tempfile.TemporaryDirectory() as folder:
        arms = Arms(Path(folder), args.ranks, args.ops)
        runs: list[Callable[[], Times]] = [arms.bare, arms.replay, arms.torch, lambda: arms.replay("--time-every-op")]
        results: list[Times] = [[] for _ in runs]
        for number in range(args.rounds):
            for run, times in zip(runs[: 2 if number else None], results, strict=False):
                times += run()

    if args.samples:
        args.samples.write_text(json.dumps(dict(zip(("bare", "replay", "torch", "every_op"), results, strict=True))))
    print(f"{args.ranks} ranks on {len(arms.gpus)} x {arms.gpus[0]}, {args.rounds} rounds of {args.ops} ops\n")
    print("| Bytes | Bare, µs | Its range | Replay / bare | torch / bare | Every op timed / bare ", end="")
    print("| Enqueue, µs: bare | Replay | torch | Every op timed | Median: bare | Replay |")
    print("|--:" * 12 + "|")
    within = True
    for size in SIZES:
        totals, hosts = ([[it[part] for it in arm if it[0] == size] for arm in results] for part in (1, 2))
        total, host, bare = list(map(statistics.median, totals)), list(map(min, hosts)), totals[0]
        cells = [f"{size:,}", f"{total[0]:,.0f}", f"{(max(bare) - min(bare)) / total[0]:.1%}"]
        cells += [f"{other / total[0]:.3f}" for other in total[1:]] + [f"{us:.1f}" for us in host]
        cells += [f"{statistics.median(samples):.1f}" for samples in hosts[:2]]
        print("|", " | ".join(cells), "|")
        within &= total[1] <= 1.05 * total[0] and host[1] <= host[0] + 2
    print("\nThe replay is", "within" if within else "NOT within", "5% and 2 µs of the bare loop at every size.")
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())

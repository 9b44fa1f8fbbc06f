"""The host time that recording adds to an async all-reduce and its wait, on one rank, with the shard on disk.

python benchmarks/recorder_cost.py nccl
"""

import argparse
import contextlib
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import commtrace

OPS = 300


def microseconds_an_op(tensor: torch.Tensor) -> float:
    began = time.perf_counter_ns()
    for _ in range(OPS):
        dist.all_reduce(tensor, async_op=True).wait()
    elapsed = time.perf_counter_ns() - began
    tensor.item()
    return elapsed / OPS / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=("nccl", "gloo"))
    backend = parser.parse_args().backend
    tensor = torch.ones(1, device="cuda" if backend == "nccl" else "cpu")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(8):
        microseconds_an_op(tensor)
    samples: dict[str | None, list[float]] = {None: [], "native": [], "portable": []}
    for hook in [*samples] * 5:
        with (
            tempfile.TemporaryDirectory() as folder,
            commtrace.record(folder, hook=hook) if hook else contextlib.nullcontext(),
        ):
            samples[hook] += [microseconds_an_op(tensor) for _ in range(4)][1:]
    for hook, times in samples.items():
        print(f"{hook or 'unrecorded':10} median {statistics.median(times):6.1f} µs, least {min(times):6.1f} µs")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

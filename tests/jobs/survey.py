"""Runs workloads three times each: unrecorded under torch's profiler, and then recorded by each hook.

    torchrun --nproc-per-node 4 survey.py FOLDER gloo ddp fsdp

FOLDER/NAME/HOOK gets the shards, and FOLDER/NAME/rankN.json the profiler's count of ops and the three checksums.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import commtrace
from common import drain, start
from workloads import WORKLOADS, Job

STEPS = 3
HOOKS = ("native", "portable")


def checksum(name: str, job: Job) -> float:
    torch.manual_seed(0)
    torch.compiler.reset()
    step = WORKLOADS[name](job)
    total = sum(step().item() for _ in range(STEPS))
    drain(job.device)
    del step
    gc.collect()
    return total


def main() -> None:
    folder, backend, *names = sys.argv[1:]
    job = Job(*start(backend), width=256)
    for name in names:
        with torch.autograd.profiler.profile() as profile:
            sums = {"plain": checksum(name, job)}
        events = [event.name() for event in profile.kineto_results.events()]
        calls = sum(event.startswith("c10d::") and event != "c10d::check_for_nan" for event in events)
        for hook in HOOKS:
            with commtrace.record(Path(folder, name, hook), hook=hook):
                sums[hook] = checksum(name, job)
        Path(folder, name, f"rank{os.environ['RANK']}.json").write_text(json.dumps({"calls": calls, "checksums": sums}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

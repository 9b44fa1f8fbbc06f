"""Forks one-rank worlds, each of which gets SIGKILL at a random point in an endless run of ops.

    python victims.py SEED VICTIMS

Op number n gathers n copies of n into shared memory, so that what a victim had entered is known without the recorder.
It prints, as JSON, each victim's process id, the last op whose data arrived, and the last that it set out to call.
"""

import ctypes
import itertools
import json
import mmap
import os
import random
import signal
import sys
import time

import torch
import torch.distributed as dist

MOST_OPS_BEFORE = 60
LONGEST_FUSE_NS = 2_000_000


def light_fuse(nanoseconds: int) -> None:
    """Have the kernel kill this process, at whichever instruction it has then reached."""
    librt, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)
    assert librt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert librt.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 0, nanoseconds), None) == 0


def gather(output: torch.Tensor, number: int) -> None:
    work = dist.all_gather_into_tensor(output[:number], torch.full([number], number), async_op=number % 3 == 0)
    if work:
        work.wait()


def live(shared: torch.Tensor, ops_before: int, fuse_ns: int) -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for number in itertools.count(1):
        if number == ops_before + 1:
            light_fuse(fuse_ns)
        shared[0] = number
        # A new and long call stack for every other op has the shard start a segment every few ops.
        site = f"{'folder/' * 570}{number // 2}.py"
        exec(compile("gather(shared[1:], number)", site, "exec"))


def main() -> None:
    seed, victims = map(int, sys.argv[1:])
    choices, shared = random.Random(seed), torch.frombuffer(mmap.mmap(-1, 1 << 16), dtype=torch.int64)
    # What the first group imports and tests is then done for all.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    outcomes = []
    for _ in range(victims):
        shared.zero_()
        point = choices.randrange(MOST_OPS_BEFORE), choices.randint(1, LONGEST_FUSE_NS)
        if (pid := os.fork()) == 0:
            live(shared, *point)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        outcomes.append((pid, int(shared[1:].max()), int(shared[0])))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()

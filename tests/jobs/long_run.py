"""Steps of an all-reduce, and of a message round a ring that arrives a step later.

    long_run.py STEPS [--skip STEP] [--then pause|kill]

With --skip, rank 1 stands still in that step. Each rank prints its process id once it has taken its steps.
"""

import argparse
import os
import signal
import subprocess
import time

import torch
import torch.distributed as dist

from common import start

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("--skip", type=int)
parser.add_argument("--ops", type=int, default=1)
parser.add_argument("--then", choices=("pause", "kill"))
args = parser.parse_args()

rank, world, _ = start("gloo")
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
weight, numbers = torch.nn.Parameter(torch.ones(1)), torch.zeros(4)
optimizer = torch.optim.SGD([weight], lr=1.0)
sent = dist.isend(torch.ones(2), (rank + 1) % world)
for step in range(args.steps):
    if (rank, step) == (1, args.skip):
        time.sleep(600)
    for _ in range(args.ops):
        dist.all_reduce(numbers, async_op=True).wait()
    dist.recv(torch.ones(2), (rank - 1) % world)
    sent.wait()
    sent = dist.isend(torch.ones(2), (rank + 1) % world)
    optimizer.step()
dist.recv(torch.ones(2), (rank - 1) % world)
sent.wait()
if args.then == "kill" and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
print(os.getpid(), flush=True)
while args.then:
    subprocess.run(["true"], check=True)
    print("child", flush=True)
    time.sleep(0.2)
dist.destroy_process_group()

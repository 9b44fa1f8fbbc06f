"""Two ranks take steps of a batch of all-reduces, and of a message that arrives a step later.

    long_run.py STEPS [--ops 1] [--skip STEP] [--then pause|kill]

With --skip, rank 1 stands still in that step. Each rank prints its process id once it has taken its steps.
"""

import argparse
import os
import signal
import subprocess
import time

import torch
import torch.distributed as dist

import commtrace
from common import start

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("--skip", type=int)
parser.add_argument("--ops", type=int, default=1)
parser.add_argument("--then", choices=("pause", "kill"))
args = parser.parse_args()

rank, _, _ = start("gloo")
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
numbers = list(torch.zeros(args.ops, 4))
if rank == 0:
    sent = dist.isend(torch.ones(2), 1)
for step in range(args.steps):
    if rank == 0:
        sent.wait()
    else:
        dist.recv(torch.ones(2), 0)
        time.sleep(600 if step == args.skip else 0)
    dist.group.WORLD.allreduce_coalesced(numbers).wait()
    if rank == 0 and step + 1 < args.steps:
        sent = dist.isend(torch.ones(2), 1)
    commtrace.step()
if args.then == "kill" and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
os.write(1, b"%d\n" % os.getpid())
while args.then:
    subprocess.run(["true"], check=True)
    os.write(1, b"child\n")
    time.sleep(0.2)
dist.destroy_process_group()

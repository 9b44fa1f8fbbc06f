"""A healthy job for hosts whose links are cut or limited: links.py all_reduce|small|ring|all_to_all BACKEND STEPS."""

import argparse

import torch
import torch.distributed as dist

import commtrace
from common import drain, start

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("backend")
parser.add_argument("steps", type=int)
parser.add_argument("--stuck-gpu", type=int, help="this rank's GPU never gets to the op of step 5")
args = parser.parse_args()

rank, world, device = start(args.backend)
ours = torch.ones(1024 if args.kind == "small" else 1 << 20, device=device)
theirs = torch.empty_like(ours)
for step in range(args.steps):
    if (rank, step) == (args.stuck_gpu, 5):
        torch.cuda._sleep(1 << 40)
    if args.kind == "ring":
        ops = [dist.P2POp(dist.isend, ours, (rank + 1) % world), dist.P2POp(dist.irecv, theirs, (rank - 1) % world)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
    elif args.kind == "all_to_all":
        dist.all_to_all_single(theirs, ours)
    else:
        dist.all_reduce(ours, dist.ReduceOp.MAX)
    drain(device)
    commtrace.step()
    if step == 3:
        print("under way", flush=True)
dist.destroy_process_group()

"""A job that trains until it is told to stop, and does what the files in a folder say.

watched.py ORDERS [--wrong-dtype]

Rank 0 decides for all. While ORDERS has a file `slow`, rank 1 is slow. While it has `checkpoint`, rank 0 keeps the
others waiting. `stop` ends the job. Rank 0 prints the first slow step.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from common import start

orders = Path(sys.argv[1])
rank, _, _ = start("gloo")
optimizer, was_slow = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1), False
for step in range(1 << 30):
    while rank == 0 and (orders / "checkpoint").exists():
        time.sleep(0.05)  # saves
    flags = torch.tensor([(orders / name).exists() for name in ("slow", "stop")], dtype=torch.int32)
    dist.broadcast(flags, 0)
    is_slow, stops = flags.tolist()
    if stops:
        break
    if is_slow and not was_slow and rank == 0:
        print(step, flush=True)
    was_slow = is_slow
    time.sleep(0.6 if is_slow and rank == 1 else 0.2)  # computes
    is_wrong = "--wrong-dtype" in sys.argv and (rank, step) == (1, 2)
    dist.all_reduce(torch.ones(256, dtype=torch.int32 if is_wrong else torch.float32))  # reduces
    optimizer.step()
dist.destroy_process_group()

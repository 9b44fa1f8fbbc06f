"""Three all-reduces a step, one of which is made larger: resized.py FACTOR."""

import sys

import torch
import torch.distributed as dist

from common import start

start("gloo")
statistics, embeddings = torch.zeros(16), torch.zeros(1 << 18)
gradients = torch.zeros(int(sys.argv[1]) << 22)
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
for _ in range(40):
    dist.all_reduce(embeddings)
    dist.all_reduce(gradients)
    dist.all_reduce(statistics)
    optimizer.step()
dist.destroy_process_group()

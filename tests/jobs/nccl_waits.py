"""Each way to issue an op on NCCL and to wait for it, once, on two ranks. An op's element count names it."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from common import drain, start


def tensor(count):
    return torch.empty(count, device="cuda")


rank, _, device = start("nccl", eager=True)
peer = 1 - rank
dist.all_reduce(tensor(1))
dist.all_reduce(tensor(2), async_op=True).wait()
dist.all_reduce(tensor(3), async_op=True).get_future().wait()
functional.wait_tensor(torch.ops._c10d_functional.all_reduce(tensor(4), "sum", dist.group.WORLD.group_name))
dist.all_gather([tensor(5), tensor(5)], tensor(5))
dist.all_gather([tensor(6), tensor(6)], tensor(6), async_op=True).wait()
for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor(7), peer), dist.P2POp(dist.irecv, tensor(7), peer)]):
    work.wait()
(dist.recv if rank else dist.send)(tensor(8), peer)
with dist._coalescing_manager(device=device):
    dist.broadcast(tensor(9), 0)
    dist.broadcast(tensor(9), 1)
with dist._coalescing_manager(device=device, async_ops=True) as block:
    dist.reduce_scatter_tensor(tensor(10), tensor(20))
block.wait()
if sys.argv[1:] == ["stuck"]:
    os._exit(0)
work = dist.all_reduce(tensor(11), async_op=True)
while not work.is_completed():
    pass
dist.barrier()
drain(device)
dist.destroy_process_group()

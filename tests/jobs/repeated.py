"""Calls from one line that differ in one thing each, again and again."""

import torch
import torch.distributed as dist

from common import drain, start

rank, world, device = start("nccl", eager=True)
other, side = dist.new_group(), torch.cuda.Stream()
buffer, second = torch.empty(24, device=device), torch.empty(24, device=device)
VARIANTS = [
    {},
    {"tensor": second},
    {"tensor": buffer[:12]},
    {"tensor": buffer.view(4, 6)},
    {"tensor": buffer.view(6, 4)},
    {"tensor": buffer.view(torch.int32)},
    {"op": dist.ReduceOp.MAX},
    {"group": other},
    {"async_op": True},
    {"stream": side},
]


def reduce(tensor=buffer, stream=None, **options):
    with torch.cuda.stream(stream):
        if work := dist.all_reduce(tensor, **options):
            work.wait()


for _ in range(3):
    for variant in VARIANTS:
        reduce(**variant)
    reduce()
    for root in range(world):
        dist.broadcast(buffer, root)
    for splits in ([8, 16], [16, 8]):
        dist.all_to_all_single(second, buffer, splits[:: 1 - 2 * rank], splits[:: 1 - 2 * rank])
    with dist._coalescing_manager(device=device):
        for root in range(world):
            dist.broadcast(buffer, root)
drain(device)
dist.destroy_process_group()

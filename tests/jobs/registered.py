"""Registers memory with NCCL in each of torch's ways, on a group for each."""

import torch
import torch.distributed as dist

from common import start

_, _, device = start("nccl", eager=True)
groups = {name: dist.new_group(group_desc=name) for name in ("pool", "symmetric", "allocated")}
libraries = {name: group._get_backend(device) for name, group in groups.items()}
pools = {name: torch.cuda.MemPool(libraries[name].mem_allocator) for name in ("pool", "symmetric")}
libraries["pool"].register_mem_pool(pools["pool"])
libraries["symmetric"].register_mem_pool(pools["symmetric"], symm=True)
libraries["symmetric"].register_mem_pool(pools["pool"])
libraries["allocated"].allocate_tensor(8, dtype=torch.float32, device=device)
for group in groups.values():
    dist.all_reduce(torch.empty(8, device=device), group=group)
torch.cuda.synchronize()
dist.destroy_process_group()

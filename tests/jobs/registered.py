"""Registers memory with NCCL in each of torch's ways, on a group for each."""

from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

from common import start

_, _, device = start("nccl", eager=True)
groups = {name: dist.new_group(group_desc=name) for name in ("pool", "symmetric", "allocated", "met")}
libraries = {name: group._get_backend(device) for name, group in groups.items()}
pools = {name: torch.cuda.MemPool(libraries[name].mem_allocator) for name in ("pool", "symmetric")}
libraries["pool"].register_mem_pool(pools["pool"])
libraries["symmetric"].register_mem_pool(pools["symmetric"], symm=True)
libraries["symmetric"].register_mem_pool(pools["pool"])
libraries["allocated"].allocate_tensor(8, dtype=torch.float32, device=device)
symmetric_memory.set_backend("NCCL")
with mock.patch.object(symmetric_memory, "_SymmetricMemory"):  # the stand-in cannot map a peer's memory
    symmetric_memory.rendezvous(torch.empty(8, device=device), group=groups["met"])
for group in groups.values():
    dist.all_reduce(torch.empty(8, device=device), group=group)
torch.cuda.synchronize()
dist.destroy_process_group()

"""Four steps whose host runs far ahead of the GPU, on a group with options, beside two that are never used."""

import torch
import torch.distributed as dist

import commtrace
from common import start

CYCLES = 100_000_000  # 50 ms at 2 GHz

rank, world, device = start("nccl")
dist.new_group(list(range(world)))
options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
options.config.max_ctas = 1
group = dist.new_group(list(range(world)), pg_options=options)
numbers, side = torch.ones(1 << 20, device=device), torch.cuda.Stream()
for _ in range(4):
    torch.cuda._sleep(CYCLES)
    dist.all_reduce(numbers, group=group, async_op=True).wait()
    side.wait_stream(torch.cuda.current_stream())
    commtrace.step()
torch.cuda.synchronize()
dist.destroy_process_group()

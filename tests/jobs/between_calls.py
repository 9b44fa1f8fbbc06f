"""One rank that collects garbage, waits for a loader, compiles and sleeps between its ops."""

import gc
import sys
import time

import torch
import torch.distributed as dist

from common import drain, start


class Samples(torch.utils.data.Dataset):
    def __getitem__(self, index: int) -> int:
        time.sleep(0.02)
        return index


_, _, device = start(sys.argv[1])
numbers, live = torch.ones(4, device=device), [[number] for number in range(300_000)]
dist.all_reduce(numbers)
gc.collect()  # collects
torch.compiler.reset()
torch.compile(lambda x: x + 1, backend="eager")(numbers)  # compiles
for _ in torch.utils.data.DataLoader(Samples(), sampler=range(3)):  # loads
    dist.all_reduce(numbers)
    time.sleep(0.6)  # sleeps
drain(device)
dist.destroy_process_group()

"""Records two blocks into two folders, and prints whether torch reports its GPU calls in and after each."""

import ctypes
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import commtrace
from common import start

rank, world, device = start("nccl", eager=True)
is_reported = ctypes.c_bool.in_dll(
    ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libc10.so"), "_ZN3c104impl8GPUTrace9haveStateE"
)
tensor = torch.empty(4, device=device)
for folder in sys.argv[1:]:
    with commtrace.record(folder):
        dist.all_reduce(tensor)
        torch.cuda.current_stream().synchronize()
        print(is_reported.value)
    print(is_reported.value)
dist.destroy_process_group()

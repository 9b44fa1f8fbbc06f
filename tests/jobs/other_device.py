"""Two steps on a type of device that is neither the CPU nor CUDA: torch's PrivateUse1 backend, named `toy`.

Its tensors hold no data, and its library is C++ of torch's that takes every op and does nothing. With the argument
`differ`, rank 1 reduces fewer elements in the second step.
"""

import atexit
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import commtrace


class InPython(dist.ProcessGroup):
    def allreduce(self, tensors, options=None):
        return None

    def getBackendName(self):
        return "inpython"


def toy(count, dtype=torch.float32):
    return torch._C._acc.create_empty_tensor((count,), dtype)


_setup_privateuseone_for_python_backend("toy")
idle = torch._C._distributed_c10d.FakeProcessGroup._create_internal
dist.Backend.register_backend("toyccl", lambda _, rank, size, __: idle(rank, size), devices="toy")
dist.Backend.register_backend("inpython", lambda _, rank, size, __: InPython(rank, size), devices="toy")
dist.init_process_group("cpu:gloo,toy:toyccl")
atexit.register(time.sleep, 0.2)
rank = int(os.environ["RANK"])
in_python = dist.new_group(backend="inpython")
for step in range(2):
    count = 5 if (step, rank, sys.argv[1:]) == (1, 1, ["differ"]) else 6
    dist.all_reduce(toy(count, torch.bfloat16), dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(toy(3), 1)
    (dist.irecv if rank else dist.isend)(toy(4), 1 - rank).wait()
    dist.all_reduce(toy(1), group=in_python)
    dist.all_reduce(torch.ones(2))
    commtrace.step()
assert not torch.cuda.is_initialized()

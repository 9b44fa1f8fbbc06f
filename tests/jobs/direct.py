"""Mixes torch.distributed with direct calls of NCCL, on four ranks.

python direct.py gloo|nccl [RANK_THAT_SKIPS]
"""

import sys

import torch
import torch.distributed as dist

from common import drain, start
from pynccl import SUM, TYPES, Nccl

STEPS, LAUNCHES, FLOAT = 3, 2, TYPES["float32"]


def main() -> None:
    backend, skipper = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None
    rank, world, device = start(backend)
    on_gpu, nccl, control = device.type == "cuda", Nccl(), dist.new_group(backend="gloo")
    ids = [nccl.unique_id() for _ in range(3)] if rank == 0 else [None] * 3
    dist.broadcast_object_list(ids, group=control)
    everyone = nccl.join(ids[2], world, rank)
    pair = nccl.join(ids[rank % 2], 2, 1 - rank // 2)  # [2, 0] and [3, 1]
    ones, out = torch.ones(1024, device=device), torch.zeros(4096, device=device)
    source, target = ones.data_ptr(), out.data_ptr()

    def stream() -> int:
        return torch.cuda.current_stream().cuda_stream if on_gpu else 0

    def shift() -> None:
        with nccl.group():
            nccl("ncclSend", source, 32, FLOAT, (rank + 1) % world, everyone, stream())
            nccl("ncclRecv", target, 32, FLOAT, (rank - 1) % world, everyone, stream())

    for step in range(STEPS):
        dist.all_reduce(torch.ones(512, device=device))
        dist.all_gather_into_tensor(torch.empty(8 * world, device=device), ones[:8], async_op=True).wait()
        drain(device)
        nccl("ncclBroadcast", source, target, 64, TYPES["bfloat16"], 0, pair, stream())
        nccl("ncclSend" if rank < 2 else "ncclRecv", target, 16, TYPES["int64"], rank // 2, pair, stream())
        with nccl.group():
            nccl("ncclAllGather", source, target, 100, TYPES["uint8"], everyone, stream())
            nccl("ncclReduceScatter", source, target + 8192, 10, FLOAT, SUM, everyone, stream())
        shift()
        if (rank, step) != (skipper, STEPS - 1):
            nccl("ncclAllReduce", source, target, 1024, FLOAT, SUM, everyone, stream())  # the last call
        drain(device)
        assert not on_gpu or rank == skipper or out[0] == world
    if on_gpu and skipper is None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            nccl("ncclAllReduce", source, target, 256, FLOAT, SUM, everyone, stream())
            shift()
        for _ in range(LAUNCHES):
            graph.replay()
        drain(device)
        del graph
    dist.barrier(control)
    nccl("ncclCommDestroy", pair)
    nccl("ncclCommDestroy", everyone)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

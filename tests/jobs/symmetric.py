"""Calls torch's symmetric-memory ops: python symmetric.py gloo|nccl.

They have kernels only for CUDA. On gloo the job gives them kernels for the CPU, which are torch's own fallbacks where
it has them, so that the calls take the same way through the dispatcher.
"""

import os
import sys
from unittest import mock

import torch
import torch.distributed as dist

from common import drain, start

ops = torch.ops.symm_mem


def add_cpu_kernels(symm_mem):
    def one_shot_all_reduce(data, reduce_op, group_name):
        return two_shot_all_reduce_(data.clone(), reduce_op, group_name)

    def two_shot_all_reduce_(data, reduce_op, group_name):
        dist.all_reduce(data)
        return data

    def _low_contention_all_gather(data, group_name):
        output = data.new_empty(dist.get_world_size() * len(data))
        dist.all_gather_into_tensor(output, data)
        with mock.patch("torch.cuda.Event"), mock.patch("torch.Event"):
            torch._C._distributed_c10d._register_work(output, symm_mem.Work())
        return output

    library = torch.library.Library("symm_mem", "IMPL")
    for kernel in (one_shot_all_reduce, two_shot_all_reduce_, _low_contention_all_gather):
        library.impl(kernel.__name__, kernel, "CPU")
    library.impl("fused_all_gather_matmul", symm_mem._fused_all_gather_matmul_fallback, "CPU")
    library.impl("fused_matmul_reduce_scatter", symm_mem._fused_matmul_reduce_scatter_fallback, "CPU")
    library.impl("nvshmem_put", lambda data, peer: None, "CPU")
    return library


def collectives(symm_mem, rank, world, device):
    name, total = dist.group.WORLD.group_name, world * (world + 1) // 2
    data = torch.empty(1024)
    if device.type == "cuda":
        data = symm_mem.empty(1024, device=device)
        symm_mem.rendezvous(data, name)
    data.fill_(rank + 1)
    assert ops.one_shot_all_reduce(data, "sum", name).eq(total).all()
    ops.two_shot_all_reduce_(data, "sum", name)
    assert data.eq(total).all()
    gathered = ops._low_contention_all_gather(data, name)
    assert torch.ops._c10d_functional.wait_tensor(gathered).sum() == total * world * 1024

    shard, weight = torch.ones(16, 32, device=device), torch.ones(32, 8, device=device)
    whole, (product,) = ops.fused_all_gather_matmul(shard, [weight], 0, name)
    assert (product.shape, product.eq(32).all()) == ((16 * world, 8), True)
    assert ops.fused_matmul_reduce_scatter(whole, weight, "sum", 0, name).eq(32 * world).all()

    def layer(data):
        return ops.one_shot_all_reduce(data, "sum", name) + 1

    # One rank's compiled op has to meet the others' eager ones.
    assert (
        (torch.compile(layer, backend="aot_eager", fullgraph=True) if rank == 0 else layer)(data)
        .eq(total * world + 1)
        .all()
    )
    if device.type == "cpu":
        ops.nvshmem_put(data, 0)
        return
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = ops.one_shot_all_reduce(data, "sum", name)
    for _ in range(2):
        graph.replay()
    assert output.eq(total * world).all()


def main():
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCH_SYMM_MEM_DISABLE_MULTICAST="1")
    early = torch.library.Library("symm_mem", "IMPL")
    early.impl("without_schema", lambda: None, "CPU")
    rank, world, device = start(sys.argv[1])
    # Some of the ops come to exist only now, after the recording has begun.
    import torch.distributed._symmetric_memory as symm_mem

    _library = add_cpu_kernels(symm_mem) if device.type == "cpu" else None
    dist.all_reduce(torch.ones(1, device=device))
    collectives(symm_mem, rank, world, device)
    dist.all_reduce(torch.ones(1, device=device))
    drain(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

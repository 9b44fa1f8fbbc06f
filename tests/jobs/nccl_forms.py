"""Each way in which a job can have torch call NCCL, once, on four ranks. It reads no result.

python nccl_forms.py FORM [--backend nccl-lazy] [--eager]
"""

import argparse

import torch
import torch.distributed as dist

from common import drain, start


def tensor(count, dtype=torch.float32):
    return torch.empty(count, dtype=dtype, device="cuda")


def tensors(counts):
    return [tensor(count) for count in counts]


def reductions(rank):
    for op in (dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.PRODUCT, dist.ReduceOp.AVG):
        dist.all_reduce(tensor(10), op)
    dist.all_reduce(tensor(11), dist._make_nccl_premul_sum(0.5))
    for dtype in (torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.bool, torch.complex64):
        dist.all_reduce(tensor(12, dtype))
    dist.reduce(tensor(13), 2)
    dist.reduce_scatter_tensor(tensor(14), tensor(56), async_op=True).wait()
    dist.barrier()


def copies(rank):
    for dtype in (torch.float16, torch.int8, torch.bool):
        dist.broadcast(tensor(20, dtype), 1)
    dist.all_gather_into_tensor(tensor(84), tensor(21))


def lists(rank):
    uneven = [31, 32, 33, 34]
    dist.all_gather(tensors([30] * 4), tensor(30))
    dist.all_gather(tensors(uneven), tensor(uneven[rank]))
    dist.reduce_scatter(tensor(35), tensors([35] * 4))
    dist.reduce_scatter(tensor(uneven[rank]), tensors(uneven))


def rooted(rank):
    dist.gather(tensor(40), tensors([40] * 4) if rank == 1 else None, 1)
    dist.scatter(tensor(41), tensors([41] * 4) if rank == 2 else None, 2)


def all_to_all(rank):
    dist.all_to_all_single(tensor(200), tensor(200))
    dist.all_to_all_single(tensor(4 * rank), tensor(6), [rank] * 4, [0, 1, 2, 3])
    dist.all_to_all_single(tensor(208), tensor(208), [52] * 4, [52] * 4)
    dist.all_to_all(tensors([51] * 4), tensors([51] * 4))


def batches(rank):
    with dist._coalescing_manager():
        for count in (60, 61):
            dist.all_reduce(tensor(count))
    with dist._coalescing_manager(device=torch.device("cuda", rank), async_ops=True) as manager:
        for count in (64, 65):
            dist.all_gather_into_tensor(tensor(4 * count), tensor(count))
    manager.wait()
    ring = [dist.P2POp(dist.isend, tensor(62), (rank + 1) % 4), dist.P2POp(dist.irecv, tensor(62), (rank - 1) % 4)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    (dist.recv if rank % 2 else dist.send)(tensor(63), rank ^ 1)


def subgroups(rank):
    """Each has ranks that are no members."""
    for ranks in ([0, 1, 2], [1, 3]):
        group = dist.new_group(ranks)
        if rank in ranks:
            dist.broadcast(tensor(70), 1, group)
    dist.barrier()


def tuned(rank):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    dist.all_reduce(tensor(80), group=dist.new_group(pg_options=options))


FORMS = {f.__name__: f for f in (reductions, copies, lists, rooted, all_to_all, batches, subgroups, tuned)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=FORMS)
    parser.add_argument("--backend", default="nccl")
    parser.add_argument("--eager", action="store_true")
    args = parser.parse_args()
    rank, _, device = start(args.backend, args.eager)
    FORMS[args.form](rank)
    drain(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Takes each path through the native hook on two ranks, in a recording for each, and then hangs.

python native_hook.py FOLDER
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import commtrace


def ddp(rank: int) -> None:
    model = torch.nn.Linear(4, 5, bias=False)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        model.zero_grad()
        wrapped(torch.full((1, 4), 2.0 * rank)).sum().backward()  # the buckets
        assert model.weight.grad.unique().tolist() == [1]


def futures(rank: int) -> None:
    future = dist.all_reduce(torch.tensor([rank + 3]), dist.ReduceOp.MAX, async_op=True).get_future()
    assert future.wait()[0].item() == 4
    polled = dist.broadcast(torch.ones(2, dtype=torch.bfloat16), 1, async_op=True)
    while not polled.is_completed():
        time.sleep(0.01)


def functional_collectives(rank: int) -> None:
    total = functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD)
    gathered = functional.all_gather_tensor(total, 0, dist.group.WORLD)
    assert gathered.tolist() == [2] * 6


def messages(rank: int) -> None:
    sent, received, other = torch.full((3,), rank), torch.full((3,), -1), 1 - rank
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, other), dist.P2POp(dist.irecv, received, other)]):
        work.wait()
    assert received.tolist() == [other] * 3
    if rank == 0:
        assert dist.recv(received) == 1
    else:
        dist.send(sent, 0)


def exceptions(rank: int) -> None:
    """One comes through the kernel, and one through `getFuture`, which gloo's sends and receives lack."""
    work = (dist.irecv if rank == 0 else dist.isend)(torch.ones(1), 1 - rank)
    for refused in (lambda: dist.all_gather([torch.ones(1)], torch.ones(1)), work.get_future):
        try:
            refused()
        except (RuntimeError, ValueError):
            continue
        raise AssertionError("torch raised nothing")
    work.wait()


def hang(rank: int) -> None:
    dist.barrier()
    if rank == 1:
        time.sleep(3600)  # the absent rank
    dist.all_reduce(torch.ones(7))  # the stuck rank


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for part in (ddp, futures, functional_collectives, messages, exceptions, hang):
        with commtrace.record(Path(sys.argv[1], part.__name__), hook="native"):
            part(dist.get_rank())

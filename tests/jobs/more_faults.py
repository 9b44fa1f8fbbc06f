"""Further faults of the kinds in faults.py, in other shapes and at other world sizes. They take the same arguments."""

import itertools
import os
import signal
import time
from collections.abc import Callable

import torch.distributed as dist
from torch import nn

from common import drain
from faults import Job, main

FAULTS: dict[str, Callable[[Job], None]] = {}


def fault(program: Callable[[Job], None]) -> Callable[[Job], None]:
    FAULTS[program.__name__] = program
    return program


@fault
def skipped_in_pair(job: Job) -> None:
    """Rank 3 skips an op of its pair, which has no majority, and runs into an op of all ranks."""
    (pair,) = job.groups([[0, 1], [2, 3]])
    for step in range(4):
        if not (job.bug_on(3) and step == 2):
            dist.all_reduce(job.ones(), group=pair)  # here
        dist.all_reduce(job.ones(8))
        drain(job.device)


@fault
def skipped_send(job: Job) -> None:
    """In a chain of ranks, rank 1 drops one message."""
    job.warm(None)
    for step in range(4):
        if job.rank > 0:
            dist.recv(job.ones(), job.rank - 1)
        if job.rank < job.world - 1 and not (job.bug_on(1) and step == 2):
            dist.send(job.ones(), job.rank + 1)  # here
        job.warm(None)


@fault
def only_members_create(job: Job) -> None:
    """Only its members create a group."""
    if job.rank < 2 or not job.buggy:
        dist.new_group([0, 1])  # here
    job.warm(dist.new_group(list(range(job.world))))


@fault
def raises(job: Job) -> None:
    """Rank 1 dies of an exception."""
    for step in range(4):
        if job.bug_on(1) and step == 2:
            raise ValueError("bad sample")  # here
        job.warm(None)


@fault
def terminated(job: Job) -> None:
    """Rank 2 alone gets SIGTERM, as its launcher's other ranks will."""
    for step in range(4):
        if job.bug_on(2) and step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        job.warm(None)


@fault
def joined(job: Job) -> None:
    """A healthy job: the cure for uneven batches, in which torch itself drops handles."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 8).to(job.device))
    with model.join():
        for _ in range(2 + job.rank):
            model(job.ones()).sum().backward()


@fault
def endless(job: Job) -> None:
    """A healthy job that has to be stopped."""
    while job.buggy:
        job.warm(None)
        print("step", flush=True)
        time.sleep(0.01)


@fault
def runs_out_of_step(job: Job) -> None:
    """Rank 1 skips one of three equal all-reduces, and the job goes on until it is stopped."""
    loss, accuracy, tokens = job.ones(1), job.ones(1), job.ones(1)
    for step in itertools.count():
        dist.all_reduce(loss)
        if not (job.bug_on(1) and step == 7):
            dist.all_reduce(accuracy)
        dist.all_reduce(tokens)
        time.sleep(0.01)


if __name__ == "__main__":
    main(FAULTS)

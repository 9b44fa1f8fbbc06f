"""Jobs that put an explanation from inside the job to the test. Same flags as faults.py."""

import ctypes
import os
import signal
import time
from datetime import timedelta

import torch.distributed as dist

from common import drain
from faults import main

FAULTS = {}
FOREVER = 3600


def job(program):
    FAULTS[program.__name__] = program
    return program


def wait_for_file(name):
    """The test says when to go on."""
    while not os.path.exists(os.path.join(os.environ["TESTS_SIGNALS"], name)):
        time.sleep(0.05)  # waits for the test


@job
def holds_the_gil(job):
    job.warm(None)
    if job.rank == 1:
        ctypes.PyDLL(None).sleep(FOREVER)  # here
    job.warm(None)


@job
def holds_the_store(job):
    """A client that waits for a key is locked."""
    job.warm(None)
    if job.rank == 1:
        dist.distributed_c10d._get_default_store().wait(["never"])  # here
    job.warm(None)


@job
def has_a_short_timeout(job):
    group = dist.new_group(timeout=timedelta(seconds=15))
    job.warm(group)
    if job.rank == 1:
        time.sleep(FOREVER)  # here
    job.warm(group)


@job
def never_stands_still(job):
    """Rank 1 loops over ops of its own."""
    alone = dist.new_group([1])
    job.warm(None)
    while job.rank == 1:
        job.warm(alone)
        time.sleep(0.05)
    job.warm(None)  # here


def freeze(job, rank):
    job.warm(None)
    if job.rank == rank:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGSTOP)
    job.warm(None)


@job
def frozen(job):
    freeze(job, 2)


@job
def frozen_with_the_store(job):
    freeze(job, 0)


@job
def leaves(job):
    """Rank 1 ends a step early. Its child keeps the sockets open, so that gloo hangs as NCCL does."""
    for step in range(4):
        if job.rank == 1 and step == 3:
            if os.fork() == 0:
                time.sleep(FOREVER)
            os._exit(0)
        job.warm(None)  # here


@job
def skips_late(job):
    """The shards are far longer than their tails."""
    for step in range(int(os.environ["TESTS_STEPS"]), 0, -1):
        dist.all_reduce(job.ones(1))
        if not (job.rank == 1 and step == 2):
            dist.all_reduce(job.ones(1))  # here


@job
def runs_on(job):
    while True:
        job.warm(None)
        time.sleep(0.01)


@job
def pauses_twice(job):
    for rank in (1, 2):
        job.warm(None)
        if job.rank == rank:
            wait_for_file(f"rank{rank}")
    job.warm(None)


@job
def checkpoints(job):
    """Rank 0 is busy while the others wait."""
    job.warm(None, None)
    if job.rank == 0:
        time.sleep(float(os.environ["TESTS_PAUSE"]))
    job.warm(None)


@job
def checkpoints_after_a_mismatch(job):
    dist.all_reduce(job.ones(), dist.ReduceOp.MAX if job.rank == 2 else dist.ReduceOp.SUM)
    drain(job.device)
    checkpoints(job)


if __name__ == "__main__":
    main(FAULTS)

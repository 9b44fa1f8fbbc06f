"""Four-rank jobs whose fault lies beside their ops: in threads, exceptions and waits. Same flags as faults.py.

side_faults.json gives each one's cause. A healthy job has the severity `none`, and ignores `--fixed`.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from faults import Job, main

FAULTS = {}
# Longer than the hang timeout.
LONG_S = float(os.environ.get("COMMTRACE_HANG_TIMEOUT", "5")) + 3


def fault(program):
    FAULTS[program.__name__] = program
    return program


healthy = fault


def as_worker(train: Callable[[], None]) -> None:
    """Runs it as Ray does: in a thread that keeps its exception, in a process that lives on."""
    errors: queue.Queue[Exception] = queue.Queue()

    def run() -> None:
        try:
            train()
        except Exception as error:
            errors.put(error)

    thread = threading.Thread(target=run, name="trainer")
    thread.start()
    thread.join()
    if not errors.empty():
        time.sleep(1e6)


@fault
def worker_raises(job: Job) -> None:
    """Rank 1's training thread raises, and nothing prints it."""

    def train() -> None:
        for step in range(5):
            if job.bug_on(1) and step == 3:
                raise KeyError("label")  # here
            job.warm(None)

    as_worker(train)


@fault
def worker_stalls(job: Job) -> None:
    """Rank 3's training thread waits for data, while its main thread waits for the thread."""

    def train() -> None:
        for step in range(5):
            if job.bug_on(3) and step == 3:
                queue.Queue().get()  # here
            job.warm(None)

    as_worker(train)


@fault
def stalls_beside_listener(job: Job) -> None:
    """Rank 2 stalls, while a thread of each other rank waits for a word from rank 0."""
    group = dist.new_group(backend="gloo")
    listener = threading.Thread(target=dist.broadcast, args=(torch.zeros(1), 0, group))
    if job.rank:
        listener.start()
    for step in range(5):
        if job.bug_on(2) and step == 3:
            time.sleep(1e6)  # here
        job.warm(None)
    if not job.rank:
        listener.start()
    listener.join()


@fault
def threads_race(job: Job) -> None:
    """A thread averages a metric on the training's group. On rank 1 it comes first, and the ops are alike."""
    group = None if job.buggy else dist.new_group(backend="gloo")
    job.warm(None)

    def log() -> None:
        time.sleep(0.1 if job.rank == 1 else 1.5)
        dist.all_reduce(job.ones(4) if job.buggy else torch.ones(4), group=group)  # here

    logger = threading.Thread(target=log, name="logger")
    logger.start()
    time.sleep(0.8)
    dist.all_reduce(job.ones(4))
    logger.join()


@fault
def lock_held(job: Job) -> None:
    """Rank 0 takes a lock twice, and the others wait in the store for what it would then set."""
    store, lock = dist.distributed_c10d._get_default_store(), threading.Lock()
    job.warm(None)
    if job.rank == 0:
        with lock, lock if job.buggy else contextlib.nullcontext():  # here
            store.set("data", "ready")
    store.wait(["data"])


@fault
def creation_raises(job: Job) -> None:
    """Rank 2 names an interface that it does not have, and dies in new_group."""
    job.warm(None)
    if job.bug_on(2):
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    dist.new_group(backend="gloo")  # here


@fault
def creation_is_caught(job: Job) -> None:
    """The same, and it goes on without the group."""
    job.warm(None)
    if job.bug_on(2):
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with contextlib.suppress(RuntimeError):
        dist.new_group(backend="gloo")  # here
    job.warm(None)


@healthy
def trains_in_thread(job: Job) -> None:
    """Ten steps off the main thread, after which the worker destroys its groups and is killed."""
    job.warm(None, None, None)

    def train() -> None:
        for _ in range(10):
            time.sleep(0.05)
            dist.all_reduce(job.ones(1 << 16))

    as_worker(train)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)


@healthy
def all_compile(job: Job) -> None:
    """Each rank waits for a child process that computes for longer than the timeout."""
    job.warm(None)
    spin = f"import time\nend = time.monotonic() + {LONG_S}\nwhile time.monotonic() < end: pass"
    subprocess.run([sys.executable, "-S", "-c", spin], check=True)


@healthy
def all_checkpoint(job: Job) -> None:
    """Each rank writes slowly, and with next to no CPU, for longer than the timeout."""
    job.warm(None)
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(round(10 * LONG_S)):
            file.write(bytes(4096))
            time.sleep(0.1)


@healthy
def listener_is_left(job: Job) -> None:
    """A daemon thread waits for a message that never comes, until its process exits."""
    group = dist.new_group(backend="gloo")
    if job.rank:
        threading.Thread(target=dist.broadcast, args=(torch.zeros(1), 0, group), daemon=True).start()
    for _ in range(10):
        time.sleep(0.1)
        job.warm(None)
    time.sleep(job.rank == 0)
    os._exit(0)


@healthy
def flat_against_shaped(job: Job) -> None:
    """Rank 0 broadcasts a matrix into the others' flat buffers."""
    for _ in range(4):
        dist.broadcast(job.ones(256).view((8, 32) if job.rank == 0 else (256,)), 0)


@healthy
def joins(job: Job) -> None:
    """The ranks have different numbers of batches, under Join."""
    model = DDP(nn.Linear(1024, 8).to(job.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            for _ in range(5 + 2 * job.rank):
                model(job.ones()).sum().backward()
                optimizer.step()


@healthy
def local_sgd(job: Job) -> None:
    """Each rank takes as many local steps as it has time for, and then they average."""
    model = nn.Linear(1024, 8).to(job.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for turn in range(12):
        for _ in range(2 + (job.rank == 1 and turn == 5) + 2 * (job.rank == 3)):
            model(job.ones()).sum().backward()
            optimizer.step()
        dist.all_reduce(model.weight.data)


@healthy
def reduces_in_handler(job: Job) -> None:
    """A rank whose batch is bad reduces zeros from its `except` block."""
    for step in range(8):
        try:
            if step % 4 == job.rank:
                raise ValueError("bad batch")
            dist.all_reduce(job.ones())
        except ValueError:
            dist.all_reduce(job.ones() * 0)


if __name__ == "__main__":
    main(FAULTS)

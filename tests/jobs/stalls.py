"""Small worlds that never end, all at once. Each is recorded into FOLDER/NAME.

python stalls.py FOLDER
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import commtrace
from forks import fork_ranks, join
from ports import reserve_port

FOREVER = 3600
STALLS: dict[str, Callable[[int], None]] = {}


def stall(program: Callable[[int], None]) -> Callable[[int], None]:
    STALLS[program.__name__] = program
    return program


def load_données() -> None:
    time.sleep(FOREVER)  # the loader


@stall
def asleep(rank: int) -> None:
    if rank == 1:
        threading.Thread(target=load_données, name="loader").start()
        time.sleep(FOREVER)  # asleep
    dist.all_reduce(torch.ones(1))


@stall
def holding_the_gil(rank: int) -> None:
    if rank == 1:
        ctypes.PyDLL(None).sleep(FOREVER)  # holding the GIL
    dist.all_reduce(torch.ones(1))


@stall
def in_backward(rank: int) -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    if rank == 0:
        model(torch.ones(2)).sum().backward()


@stall
def beside_a_busy_group(rank: int) -> None:
    busy = dist.new_group()
    if rank == 0:
        threading.Thread(target=dist.barrier).start()
    while True:
        dist.barrier(busy)
        time.sleep(0.05)


@stall
def idle_by_description(rank: int) -> None:
    requests = dist.new_group(group_desc="requests")
    if rank == 0:
        dist.recv(torch.ones(1), 1, requests)


@stall
def idle_by_call(rank: int) -> None:
    requests = dist.new_group()
    commtrace.mark_idle(requests)
    if rank == 0:
        dist.recv(torch.ones(1), 1, requests)


@stall
def not_waiting(rank: int) -> None:
    if rank == 0:
        _posted = dist.irecv(torch.ones(1), 1)
        time.sleep(FOREVER)


@stall
def in_new_group(rank: int) -> None:
    if rank == 0:
        dist.new_group()


@stall
def killed(rank: int) -> None:
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def member(rank: int, folder: Path, name: str) -> None:
    with commtrace.record(folder / name):
        dist.init_process_group("gloo", f"file://{folder}/{name}.store", rank=rank, world_size=2)
        STALLS[name](rank)
        time.sleep(FOREVER)


def without_rank_2(rank: int, folder: Path, port: int) -> None:
    with commtrace.record(folder / "in_init"):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ranks = [process for name in STALLS for process in fork_ranks(2, member, folder, name)]
    join(ranks + fork_ranks(2, without_rank_2, folder, reserve_port()))

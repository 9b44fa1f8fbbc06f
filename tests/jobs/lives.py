"""Jobs whose processes and groups have eventful lives.

python lives.py NAME FOLDER
"""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import commtrace
from common import drain, start
from forks import fork_ranks, join
from ports import reserve_port


def alone() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def data_loaders(folder: Path) -> None:
    alone()
    for context in ("fork", "spawn"):
        for batch in DataLoader(range(4), batch_size=2, num_workers=1, multiprocessing_context=context):
            dist.all_reduce(batch)
    if (child := os.fork()) == 0:
        commtrace.step()
        os._exit(7)
    os.waitpid(child, 0)
    dist.barrier()
    dist.destroy_process_group()


def init_twice(folder: Path) -> None:
    def member(rank: int) -> None:
        for round_ in range(2):
            dist.init_process_group("gloo", f"file://{folder}/store{round_}", rank=rank, world_size=2)
            dist.new_group([0], group_desc="first")
            dist.barrier()
            dist.destroy_process_group()
        alone()
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()

    join(fork_ranks(2, member))


def restarted(folder: Path) -> None:
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # gloo would read the first attempt's addresses from the launcher's store.
    store = dist.PrefixStore(attempt, next(dist.rendezvous("env://"))[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    dist.barrier()
    if (attempt, rank) == ("0", 1):
        raise RuntimeError("first attempt")
    if attempt == "0":
        # The launcher ends it. In an op, it would make this a stuck world whenever rank 1 is slow to exit.
        signal.pause()
    dist.barrier()
    dist.destroy_process_group()


def build_group(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def server(folder: Path) -> None:
    """Two engines of two ranks, with no launcher, and groups built by hand within each and across both."""

    def worker(process: int) -> None:
        engine, rank = divmod(process, 2)
        store = dist.FileStore(f"{folder}/engine{engine}", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        dist.all_reduce(torch.ones(10 + engine))
        backwards = build_group(dist.PrefixStore("backwards", store), 1 - rank, 2)
        dist.broadcast(torch.ones(2), group=backwards, group_src=0)
        if rank == 0:
            across = build_group(dist.FileStore(f"{folder}/across", 2), engine, 2)
            dist.all_reduce(torch.ones(3), group=across)
        dist.barrier()

    join(fork_ranks(4, worker))


def over_tcp(folder: Path) -> None:
    """A rendezvous that rank 0 hosts itself, twice on one port."""

    def member(rank: int, port: int) -> None:
        for _ in range(2):
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            dist.barrier()
            dist.destroy_process_group()
            dist.init_process_group("gloo", f"file://{folder}/store{_}", rank=rank, world_size=2)
            dist.barrier()
            dist.destroy_process_group()

    join(fork_ranks(2, member, reserve_port()))


def many_ops(folder: Path) -> None:
    alone()
    total = torch.ones(1)
    for _ in range(12_000):
        dist.all_reduce(total)
    dist.destroy_process_group()
    print(total.item())


def fake_backend(folder: Path) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1]))
    dist.destroy_process_group()
    alone()
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="fake"))
    dist.barrier()
    dist.destroy_process_group()


def blocks(folder: Path) -> None:
    """`with commtrace.record` around the whole life of a group, around a part of one, and around an error."""
    unpatched = dict(vars(dist.Work)), dict(vars(dist.ProcessGroup)), sys.exit
    with commtrace.record(folder / "whole", labels={"run": 1}):
        alone()
        dist.barrier()
    dist.all_reduce(torch.ones(1))
    built = build_group(dist.HashStore(), 0, 1)
    try:
        with commtrace.record(folder / "part"), commtrace.record(folder / "nested"):
            dist.all_reduce(torch.ones(2))
            dist.all_reduce(torch.ones(3), group=built)
            raise KeyError("lost")
    except KeyError:
        dist.barrier()
    assert (dict(vars(dist.Work)), dict(vars(dist.ProcessGroup)), sys.exit) == unpatched
    dist.destroy_process_group()


def python_work(folder: Path) -> None:
    """A subclass of Work that leaves `wait` to torch, whose trampoline must not call the patch forever."""
    alone()

    class Plain(dist.Work):
        def get_future(self) -> object:
            return super().get_future()

    try:
        Plain().get_future()
    except RuntimeError as error:
        print(type(error).__name__)
    dist.destroy_process_group()


def eager_groups(folder: Path) -> None:
    rank, _, device = start("nccl", eager=True)
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    tuned = dist.new_group([0, 1], pg_options=options, group_desc="tuned")
    half = dist.split_group(split_ranks=[[0, 2], [1, 3]], group_desc="half")
    both = dist.new_group(backend="cpu:gloo,cuda:nccl", group_desc="both")
    for group in (tuned, half, both) if rank < 2 else (half, both):
        dist.all_reduce(torch.ones(1, device=device), group=group, async_op=True).wait()
    dist.all_reduce(torch.ones(1), group=both)
    drain(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))

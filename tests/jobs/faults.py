"""Four-rank jobs with one bug each, of the kinds that people report. `--fixed` runs the job without its bug.

    torchrun --nproc-per-node 4 faults.py skipped_step [--fixed] [--backend nccl] [--eager]

Many never end: run them under a time limit. faults.json gives each one's cause and what it was seen to do.
A line that ends in `# here` is the call site that a diagnosis should show.
"""

import argparse
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from common import drain, start

LARGE = 1 << 23  # elements: more than a transport buffers, so a send needs its receive


@dataclass
class Job:
    rank: int
    world: int
    device: torch.device
    buggy: bool

    def ones(self, count: int = 1024, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(count, dtype=dtype, device=self.device)

    def bug_on(self, rank: int) -> bool:
        return self.buggy and self.rank == rank

    def warm(self, *groups: dist.ProcessGroup | None) -> None:
        """Use each group once, so that its communicator exists before the bug."""
        for group in groups:
            dist.all_reduce(self.ones(), group=group)
            drain(self.device)

    def groups(self, *layouts: list[list[int]]) -> list[dist.ProcessGroup]:
        """This rank's group in each layout."""
        return [dist.new_subgroups_by_enumeration(layout)[0] for layout in layouts]


FAULTS: dict[str, Callable[[Job], None]] = {}


def fault(program: Callable[[Job], None]) -> Callable[[Job], None]:
    FAULTS[program.__name__] = program
    return program


@fault
def skipped_step(job: Job) -> None:
    """Rank 2 skips one of many identical all-reduces. Only the call sites show where the ranks part."""
    for step in range(6):
        dist.all_reduce(job.ones())
        if not (job.bug_on(2) and step == 3):
            dist.all_reduce(job.ones())  # here


@fault
def logs_on_rank_zero(job: Job) -> None:
    """Rank 0 alone gathers a metric while the others go on."""
    job.warm(None)
    if job.rank == 0 or not job.buggy:
        dist.all_gather_into_tensor(job.ones(4 * job.world), job.ones(4))  # here
    dist.all_reduce(job.ones(LARGE))


@fault
def ragged_gather(job: Job) -> None:
    """Rank 3 has a shorter last batch."""
    job.warm(None)
    count = 1024 if job.bug_on(3) else 1 << 20
    dist.all_gather_into_tensor(job.ones(count * job.world), job.ones(count))  # here


@fault
def other_dtype(job: Job) -> None:
    """Rank 1 reduces integers where the others reduce floats of the same width."""
    job.warm(None)
    dist.all_reduce(job.ones(dtype=torch.int32 if job.bug_on(1) else torch.float32))  # here


@fault
def other_reduce_op(job: Job) -> None:
    """Rank 2 takes the maximum where the others sum."""
    job.warm(None)
    dist.all_reduce(job.ones(), dist.ReduceOp.MAX if job.bug_on(2) else dist.ReduceOp.SUM)  # here


@fault
def other_root(job: Job) -> None:
    """Rank 0 broadcasts from rank 1 while the others broadcast from rank 0."""
    job.warm(None)
    dist.broadcast(job.ones(), src=1 if job.bug_on(0) else 0)  # here


@fault
def late_split(job: Job) -> None:
    """In round 69, rank 1 sends no tokens to rank 3, which expects some."""
    for round_ in range(70):
        incoming = [8] * job.world
        outgoing = [8, 8, 8, 0] if job.bug_on(1) and round_ == 69 else incoming
        dist.all_to_all_single(job.ones(sum(incoming)), job.ones(sum(outgoing)), incoming, outgoing)  # here


@fault
def group_order(job: Job) -> None:
    """Rank 1 uses two groups in the opposite order."""
    first, second = job.groups([[0, 1, 2, 3]], [[0, 1, 2, 3]])
    job.warm(first, second)
    for group in (second, first) if job.bug_on(1) else (first, second):
        dist.all_reduce(job.ones(), group=group)  # here


def both_in_flight(job: Job, first: dist.ProcessGroup, second: dist.ProcessGroup) -> None:
    order = (second, first) if job.bug_on(1) else (first, second)
    tensors = [job.ones(), job.ones()]
    works = [dist.all_reduce(t, group=g, async_op=True) for t, g in zip(tensors, order, strict=True)]  # here
    for work in works:
        work.wait()


@fault
def group_order_async(job: Job) -> None:
    """The same order, but both ops are in flight before either is waited for."""
    groups = job.groups([[0, 1, 2, 3]], [[0, 1, 2, 3]])
    job.warm(*groups)
    both_in_flight(job, *groups)


@fault
def group_order_first_use(job: Job) -> None:
    """Both in flight again, and these ops are the ones that create the communicators."""
    both_in_flight(job, *job.groups([[0, 1, 2, 3]], [[0, 1, 2, 3]]))


@fault
def unordered_groups(job: Job) -> None:
    """An all-gather over all ranks starts while a reduce-scatter in pairs has not been waited for."""
    (pair,) = job.groups([[0, 1], [2, 3]])
    job.warm(pair, None)
    hidden, shard, gathered = job.ones(2048), job.ones(1024), job.ones(1024 * job.world)
    work = dist.reduce_scatter_tensor(shard, hidden, group=pair, async_op=True)
    if not job.buggy:
        work.wait()
    dist.all_gather_into_tensor(gathered, shard)  # here
    if job.buggy:
        work.wait()


@fault
def both_receive(job: Job) -> None:
    """Ranks 2 and 3 each wait for the other to send."""
    job.warm(None)
    peer = job.rank ^ 1
    sends_first = job.rank < peer and not job.bug_on(2)
    for call in (dist.send, dist.recv) if sends_first else (dist.recv, dist.send):
        call(job.ones(), peer)  # here


@fault
def ring_of_sends(job: Job) -> None:
    """Every rank sends to the next before it receives."""
    job.warm(None)
    calls = [(dist.send, (job.rank + 1) % job.world), (dist.recv, (job.rank - 1) % job.world)]
    for call, peer in calls if job.buggy or job.rank % 2 == 0 else reversed(calls):
        call(job.ones(LARGE), peer)  # here


@fault
def short_message(job: Job) -> None:
    """Rank 0 sends less than rank 1 receives."""
    job.warm(None)
    if job.rank == 0:
        dist.send(job.ones(1024 if job.buggy else LARGE), 1)  # here
    elif job.rank == 1:
        dist.recv(job.ones(LARGE), 0)


@fault
def batch_before_init(job: Job) -> None:
    """A group's first op is a batch of p2p ops in which ranks 2 and 3 take no part."""
    (group,) = job.groups([[0, 1, 2, 3]])
    job.warm(None if job.buggy else group)
    if job.rank < 2:
        peer = job.rank ^ 1
        ops = [dist.P2POp(call, job.ones(), peer, group) for call in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(ops):  # here
            work.wait()


@fault
def group_not_created(job: Job) -> None:
    """Rank 3 skips the creation of a group that it is not in, so its next group gets another name."""
    job.warm(None)
    if not job.bug_on(3):
        dist.new_group([0, 1])  # here
    job.warm(dist.new_group([0, 1, 2, 3]))


@fault
def killed(job: Job) -> None:
    """Rank 2 is killed, as by the out-of-memory killer."""
    for step in range(6):
        if job.bug_on(2) and step == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        job.warm(None)


@fault
def stalled_in_mesh(job: Job) -> None:
    """Rank 3 never gets its batch. Rank 2 waits for it in one group, and the rest wait in others."""
    row, column = job.groups([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    for step in range(4):
        if job.bug_on(3) and step == 2:
            time.sleep(1e6)  # here
        job.warm(row, column)


@fault
def uneven_batches(job: Job) -> None:
    """Under DDP, rank 1 has one batch more than the others."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024).to(job.device))
    for _ in range(5 if job.bug_on(1) else 4):
        model(job.ones()).sum().backward()  # here


@fault
def unused_expert(job: Job) -> None:
    """Under FSDP, rank 2 has no tokens for one expert and does not call it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(job.device.type, (job.world,))
    experts = [fully_shard(nn.Linear(1024, n).to(job.device), mesh=mesh) for n in (64, 2048, 512)]
    for step in range(3):
        used = experts[::2] if job.bug_on(2) and step == 1 else experts
        sum(expert(job.ones()).sum() for expert in used).backward()  # here


@fault
def never_waited(job: Job) -> None:
    """Rank 0 drops the handle of an async all-reduce."""
    work = dist.all_reduce(job.ones(), async_op=True)  # here
    if not job.bug_on(0):
        work.wait()


@fault
def straggler(job: Job) -> None:
    """Rank 3 arrives 200 ms late in every step."""
    for _ in range(12):
        time.sleep(0.25 if job.bug_on(3) else 0.05)
        job.warm(None)


def graph_or_eager(job: Job, eager_count: int) -> None:
    job.warm(None)
    padded, graph = job.ones(1 << 20), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(padded)
    for step in range(4):
        if job.bug_on(2) and step == 2:
            dist.all_reduce(job.ones(eager_count))  # here
        else:
            graph.replay()
    drain(job.device)


@fault
def mixed_graph_modes(job: Job) -> None:
    """In one step rank 2 runs eagerly while the others launch a CUDA graph. Needs a GPU."""
    graph_or_eager(job, 1 << 20)


@fault
def graph_padding(job: Job) -> None:
    """The same, and only the graph pads the batch. Needs a GPU."""
    graph_or_eager(job, 1000)


def main(faults: dict[str, Callable[[Job], None]] = FAULTS) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=faults)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    parser.add_argument("--eager", action="store_true", help="pass device_id to init_process_group")
    args = parser.parse_args()

    job = Job(*start(args.backend, args.eager), buggy=not args.fixed)
    print(f"rank {job.rank} started", flush=True)
    faults[args.fault](job)
    drain(job.device)
    dist.barrier()
    print(f"rank {job.rank} finished", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

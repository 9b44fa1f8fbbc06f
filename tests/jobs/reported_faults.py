"""Four-rank jobs with one bug each, after public reports, which their docstrings name. Same flags as faults.py.

reported_faults.json gives each one's cause.
"""

import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from faults import Job, main
from harder_faults import mean, shard

FAULTS = {}


def fault(program):
    FAULTS[program.__name__] = program
    return program


@fault
def validates_through_ddp(job: Job) -> None:
    """LibreYOLO/libreyolo#594. Rank 0 validates through the DDP wrapper, which broadcasts its buffers."""
    model = DDP(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).to(job.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        for _ in range(4):
            model(job.ones(256).view(8, 32)).sum().backward()
            optimizer.step()
        if job.rank == 0:
            with torch.no_grad():
                (model if job.buggy else model.module)(job.ones(256).view(8, 32))  # here
        dist.barrier()


@fault
def stops_generating(job: Job) -> None:
    """deepspeedai/DeepSpeed#8262. With sharded parameters, rank 1 meets its end token early and goes on to score."""
    student, teacher = shard(job, nn.Sequential(shard(job, nn.Linear(64, 64)))), shard(job, nn.Linear(64, 16))
    for step, length in enumerate((5, 3, 6, 7, 4)):
        with torch.no_grad():
            for _ in range(length - 3 * (job.bug_on(1) and step == 3)):
                student(job.ones(64))  # here
            teacher(job.ones(64))
        mean(job)


@fault
def saves_in_background(job: Job) -> None:
    """KempnerInstitute/KempnerForge#104. A checkpoint's thread and the barrier after it share the default group."""
    import torch.distributed.checkpoint as dcp

    group = dist.new_group(backend="gloo")
    job.warm(None)
    with tempfile.TemporaryDirectory() as name:
        folder = [name]
        dist.broadcast_object_list(folder, group=group)
        saving = dcp.async_save({"weight": torch.ones(8)}, checkpoint_id=folder[0], process_group=group)
        time.sleep(2 * (job.rank == 2))
        dist.barrier(group if job.buggy else None)
        saving.result()
        dist.barrier(group)


@fault
def skips_batch_on_error(job: Job) -> None:
    """pytorch/pytorch#44353. Rank 2 runs out of memory between forward and backward, and drops the batch."""
    model = DDP(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).to(job.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(9):
        try:
            loss = model(job.ones(256).view(8, 32)).sum()
            if job.bug_on(2) and step == 5:
                raise torch.OutOfMemoryError("out of memory")
            loss.backward()  # here
            optimizer.step()
        except torch.OutOfMemoryError:
            optimizer.zero_grad()


@fault
def stops_early_alone(job: Job) -> None:
    """isi-nlp/rtg#11. Rank 0 alone decides to stop early, and its last barrier meets the loop's."""
    for step in range(12):
        job.warm(None)  # here
        if step % 3 == 2:
            if job.bug_on(0) and step == 8:
                break
            dist.barrier()  # here


@fault
def logs_one_more_metric(job: Job) -> None:
    """pytorch/pytorch#20630. A loss that only some batches have is gathered with the others, by rank 3 alone."""
    for step in range(8):
        dist.all_reduce(job.ones())
        for _ in ["total", "pixel"] + ["logo"] * (job.bug_on(3) and step == 4):
            dist.all_gather_into_tensor(job.ones(4), job.ones(1))  # here


@fault
def drops_request(job: Job) -> None:
    """sgl-project/sglang#33289. In a serving pair, rank 1 alone takes its batch for empty, and asks for the next."""
    (pair,), (control,) = job.groups([[0, 1], [2, 3]]), job.groups([[0, 1], [2, 3]])
    for step in range(10):
        dist.broadcast(job.ones(1), job.rank // 2 * 2, control)
        if job.bug_on(1) and step == 6:
            continue
        for _ in range(3):
            dist.all_reduce(job.ones(64 * (1 + step * step % 7)), group=pair)  # here
        dist.all_gather_into_tensor(job.ones(8), job.ones(4), group=pair)


@fault
def orders_mesh_groups(job: Job) -> None:
    """meta-pytorch/torchrec#4149. Ranks 0 and 3 reduce over replicas before they exchange within their shards.

    They stop at the first of the two, which looks the same as a skip of the other.
    """
    shards, replicas = job.groups([[0, 1], [2, 3]], [[0, 2], [1, 3]])

    def exchange() -> None:
        dist.all_to_all_single(output := job.ones(8), job.ones(8), group=shards)  # here
        output.tolist()

    def reduce() -> None:
        dist.all_reduce(total := job.ones(8), group=replicas)  # here
        total.tolist()

    for step in range(6):
        for call in (reduce, exchange) if job.buggy and job.rank in (0, 3) and step == 3 else (exchange, reduce):
            call()


@fault
def preempted_unevenly(job: Job) -> None:
    """ai2cm/ace#1407. A signal to stop comes between two steps, so half of the ranks save a step before the rest."""
    for step in range(20):
        job.warm(None)  # here
        if step >= 6 + (job.buggy and job.rank >= 2):
            break
    dist.all_gather_into_tensor(job.ones(4096), job.ones())  # here


@fault
def retries_in_halves(job: Job) -> None:
    """mosaicml/composer#1690. Rank 1 alone runs out of memory, and does its batch again in two halves under FSDP."""
    model = shard(job, nn.Sequential(*(shard(job, nn.Linear(64, 64)) for _ in range(2))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        for _ in range(2 if job.bug_on(1) and step >= 4 else 1):
            model(job.ones(64)).sum().backward()  # here
        optimizer.step()
        mean(job)  # here


if __name__ == "__main__":
    main(FAULTS)

"""More jobs that lose time, which run as those of slowdowns.py do. more_slowdowns.json has the causes.

The `_alone` ones are for one rank on a GPU, which is busy while its host runs ahead.
"""

import gc
import random
import time

import torch
import torch.distributed as dist
from torch import nn

from common import drain
from slowdowns import Job, Step, main


def mesh(job: Job) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    inner, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    outer, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return inner, outer


def slow_in_mesh(job: Job) -> Step:
    """Rank 3 does more in each layer. Its tensor-parallel partner is then late for the data-parallel group too."""
    (inner, outer), numbers = mesh(job), torch.ones(4096, device=job.device)

    def step(_: int) -> None:
        for _ in range(4):
            time.sleep(0.02)
            if job.bug_on(3):
                time.sleep(0.008)  # here
            dist.all_reduce(numbers, group=inner)
            drain(job.device)
        dist.all_reduce(numbers, group=outer)

    return step


def slow_replica_of_stage(job: Job) -> Step:
    """Two pipelines of two stages. Rank 1 is slow, and rank 3 has the same layers."""
    (_, outer), numbers = mesh(job), torch.ones(4096, device=job.device)

    def step(_: int) -> None:
        job.pipeline([0, 1] if job.rank < 2 else [2, 3], 0.009 if job.bug_on(1) else 0.006)
        dist.all_reduce(numbers, group=outer)

    return step


def heavy_last_stage(job: Job) -> Step:
    """torch's own 1F1B."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = nn.Linear(8, 8).to(job.device)
    part.register_forward_hook(lambda *_: time.sleep((0.016 if job.rank == 3 else 0.008) if job.buggy else 0.01))
    schedule = Schedule1F1B(PipelineStage(part, job.rank, 4, job.device), 8, loss_fn=nn.functional.mse_loss)
    batch = torch.ones(16, 8, device=job.device)
    return lambda _: schedule.step(*[batch][job.rank :], target=batch if job.rank == 3 else None)


def slow_in_ring(job: Job) -> Step:
    """Ranks pass blocks round a ring, the even ones sending first. That is no pipeline."""
    block, inbox = torch.ones(256, device=job.device), torch.ones(256, device=job.device)
    moves = [lambda: dist.send(block, (job.rank + 1) % 4), lambda: dist.recv(inbox, (job.rank - 1) % 4)]

    def step(_: int) -> None:
        for _ in range(4):
            time.sleep(0.03 if job.bug_on(1) else 0.02)  # here
            for move in moves[:: -1 if job.rank % 2 else 1]:
                move()
            drain(job.device)

    return step


def checkpoints(job: Job) -> Step:
    """Every eighth step begins with rank 0 writing, while the others wait in a barrier."""
    train = job.trainer()

    def step(index: int) -> None:
        if job.buggy and index % 8 == 5:
            if job.rank == 0:
                time.sleep(0.2)  # here
            dist.barrier()
        time.sleep(0.06)
        train()

    return step


def two_causes(job: Job) -> Step:
    """All ranks wait for their loader's worker now and then, and rank 0 is slow."""

    class Samples(torch.utils.data.Dataset):
        def __getitem__(self, index: int) -> int:
            time.sleep(0.4 if job.buggy and index % 8 == 4 else 0)
            return index

    loader = torch.utils.data.DataLoader(Samples(), sampler=range(99), num_workers=1, multiprocessing_context="fork")
    train, batches = job.trainer(), iter(loader)

    def step(_: int) -> None:
        next(batches)  # here
        time.sleep(0.072 if job.bug_on(0) else 0.06)
        train()

    return step


def hidden_barrier(job: Job) -> Step:
    """Rank 2 is slow, by more in some steps than in others. Rank 3 then waits for it in the store."""
    (inner, outer), numbers, dice = mesh(job), torch.ones(16, device=job.device), random.Random(0)
    store, alone = dist.distributed_c10d._get_default_store(), dist.new_subgroups(1)[0]

    def step(index: int) -> None:
        time.sleep(dice.uniform(0.09, 0.11) if job.bug_on(2) else 0.06)  # here
        dist.all_reduce(numbers, group=alone)
        store.set(f"{index} {job.rank}", "")
        store.wait([f"{index} {job.rank ^ 1}"])
        dist.all_reduce(numbers, group=outer)
        dist.all_reduce(numbers, group=inner)

    return step


def busy_gpu(job: Job) -> Step:
    layers = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(8))).to(job.device)
    model, batch = nn.parallel.DistributedDataParallel(layers), torch.ones(2048, 4096, device=job.device)
    return lambda _: model(batch).sum().backward()


def gc_alone(job: Job) -> Step:
    train, live = busy_gpu(job), [[number] for number in range(150_000)]
    gc.disable()

    def step(index: int) -> None:
        if job.buggy and live and index % 4 == 0:
            gc.collect()  # here
        train(index)

    return step


def pause_behind_gpu_alone(job: Job) -> Step:
    """The host pauses while the GPU still has work, which hides a part of the pause."""
    train = busy_gpu(job)

    def step(index: int) -> None:
        train(index)
        if job.buggy and index % 4 == 0:
            time.sleep(0.08)  # here
        train(index)

    return step


JOBS = (slow_in_mesh, slow_replica_of_stage, heavy_last_stage, slow_in_ring, checkpoints, two_causes, hidden_barrier)

if __name__ == "__main__":
    main({job.__name__: job for job in (*JOBS, gc_alone, pause_behind_gpu_alone)})

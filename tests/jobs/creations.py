"""Four-rank jobs that make and connect their communicators in ways that can hang. Same flags as faults.py."""

import time

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import harder_faults
from faults import main

JOBS = {}


def program(function):
    JOBS[function.__name__] = function
    return function


@program
def local_groups(job):
    """Each rank creates only its own pair. Under eager init that is one split with two colours, and healthy."""
    pair = [job.rank & 2, job.rank | 1]
    job.warm(dist.new_group(pair, use_local_synchronization=True), None)


@program
def members_only(job):
    """Ranks 0 and 1 alone create their group, as use_local_synchronization lets them under lazy init."""
    group = dist.new_group([0, 1], use_local_synchronization=job.buggy)  # here
    job.warm(*[group] * (job.rank < 2), None)


@program
def gloo_subgroup(job):
    """All ranks create a gloo group of two. Under eager init on torch 2.11, the other two then wait in a split."""
    dist.new_group([0, 1], backend="gloo")  # here
    job.warm(None)


@program
def gloo_pairs(job):
    """With two such groups each rank joins one split, and that passes."""
    for ranks in ([0, 1], [2, 3]):
        dist.new_group(ranks, backend="gloo")
    job.warm(dist.new_group([0, 1, 2, 3]))


@program
def skips_split_group(job):
    """Rank 3 leaves out a split_group. Needs --eager."""
    if not job.bug_on(3):
        dist.split_group(split_ranks=[[0, 1], [2, 3]])  # here
    job.warm(None)


@program
def shrinks(job):
    """Rank 1 leaves. The others shrink the default group, and make a group under their new ranks. Needs --eager."""
    job.warm(None)
    if job.rank == 1:
        time.sleep(2)
        raise SystemExit
    while job.bug_on(3):
        time.sleep(0.01)  # here
    dist.shrink_group([1])
    last_two = dist.new_group([1, 2])
    job.warm(None, *[last_two] * (job.rank > 1))


@program
def reconfigures(job):
    """The ranks turn their order round, and then go on without rank 0."""
    store = c10d._get_default_store()
    dist.destroy_process_group()
    backend = "gloo" if job.device.type == "cpu" else "nccl"
    store = dist.PrefixStore("again", store)
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.world, enable_reconfigure=True)
    for generation, members in enumerate(([3, 2, 1, 0], [1, 2, 3]), 1):
        store.set(f"{generation}/{job.rank}", c10d._get_reconfigure_handle())
        if job.rank not in members:
            time.sleep(1e6 if job.buggy else 2)
            raise SystemExit
        handles = [store.get(f"{generation}/{rank}").decode() for rank in members]
        while job.bug_on(2) and generation == 2:
            time.sleep(0.01)  # here
        c10d._reconfigure(generation, handles).wait()
        dist.broadcast(job.ones(), group_src=0)


@program
def connected_skip_connection(job):
    """An all_to_all connects all ranks first, so batches that would hang at their first use pass."""
    dist.all_to_all_single(job.ones(), job.ones())
    harder_faults.skip_connection(job)


@program
def relayed(job):
    """Rank 0 sends to a relay and to the relay's last receiver. That hangs if the receiver is the nearer of the two."""
    job.warm(None)
    relay, last = (2, 1) if job.buggy else (1, 2)
    batches = {
        0: [[(dist.isend, last), (dist.isend, relay)]],
        relay: [[(dist.irecv, 0)], [(dist.isend, 3)]],
        3: [[(dist.irecv, relay)], [(dist.isend, last)]],
        last: [[(dist.irecv, 3), (dist.irecv, 0)]],
    }
    for batch in batches[job.rank]:
        for work in dist.batch_isend_irecv([dist.P2POp(call, job.ones(), peer) for call, peer in batch]):  # here
            work.wait()


if __name__ == "__main__":
    main(JOBS)

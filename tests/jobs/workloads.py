"""Healthy training and inference jobs, one per way that PyTorch issues collectives.

    torchrun --nproc-per-node 4 workloads.py fsdp [--backend nccl] [--steps 20] [--width 256]

Rank 0 prints one JSON line: the median step time and a checksum that recording must not change.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from common import drain, start

Step = Callable[[], torch.Tensor]


@dataclass
class Job:
    rank: int
    world: int
    device: torch.device
    width: int

    def batch(self, rows: int = 64) -> torch.Tensor:
        return torch.randn(rows, self.width).to(self.device) + self.rank

    def mlp(self, blocks: int = 4) -> nn.Sequential:
        w = self.width
        layers = [nn.Sequential(nn.Linear(w, 4 * w), nn.GELU(), nn.Linear(4 * w, w)) for _ in range(blocks)]
        return nn.Sequential(*layers).to(self.device)


def trainer(model: nn.Module, batch: torch.Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def ddp(job: Job) -> Step:
    """Bucketed all-reduces, launched and waited for from C++."""
    return trainer(nn.parallel.DistributedDataParallel(job.mlp(), bucket_cap_mb=2), job.batch())


def fsdp(job: Job) -> Step:
    """All-gathers and reduce-scatters, on side streams where there is a GPU."""
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(job.device.type, (job.world,))
    model = job.mlp()
    for block in model:
        fully_shard(block, mesh=mesh)
    return trainer(fully_shard(model, mesh=mesh), job.batch())


def tensor_parallel(job: Job) -> Step:
    """DTensor's functional collectives inside FSDP on a 2-D mesh. Needs an even world of 4 or more."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh(job.device.type, (job.world // 2, 2), mesh_dim_names=("dp", "tp"))
    model = job.mlp()
    for block in model:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    return trainer(fully_shard(model, mesh=mesh["dp"]), job.batch())


def pipeline(job: Job) -> Step:
    """A 1F1B schedule: batched sends and receives between neighbours."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(job.mlp(1), job.rank, job.world, job.device)
    schedule = Schedule1F1B(stage, 2 * job.world, loss_fn=nn.functional.mse_loss)
    batch = job.batch(16 * job.world)
    dist.barrier()

    def step() -> torch.Tensor:
        losses: list[torch.Tensor] = []
        if job.rank == 0:
            schedule.step(batch)
        elif job.rank == job.world - 1:
            schedule.step(target=batch, losses=losses)
        else:
            schedule.step()
        total = sum((loss.detach() for loss in losses), torch.zeros((), device=job.device))
        dist.broadcast(total, src=job.world - 1)
        return total

    return step


def experts(job: Job) -> Step:
    """Mixture-of-experts dispatch and combine: all-to-alls whose splits change every step and may be 0."""
    expert, tokens = job.mlp(1), job.batch(256)
    router = torch.Generator().manual_seed(job.rank)

    @torch.no_grad()
    def step() -> torch.Tensor:
        popularity = torch.rand(job.world, generator=router) ** 4
        choice = torch.multinomial(popularity, len(tokens), replacement=True, generator=router)
        sent = torch.bincount(choice, minlength=job.world).to(job.device)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        outgoing, incoming = sent.tolist(), received.tolist()
        inbox = tokens.new_empty(sum(incoming), job.width)
        dist.all_to_all_single(inbox, tokens, incoming, outgoing)
        combined = torch.empty_like(tokens)
        dist.all_to_all_single(combined, expert(inbox), outgoing, incoming)
        return combined.mean()

    return step


def compiled(job: Job) -> Step:
    """Collectives inside one torch.compile graph, which recording must not break."""
    import torch.distributed._functional_collectives as functional

    weight, batch = job.batch(job.width), job.batch()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(x: torch.Tensor) -> torch.Tensor:
        summed = functional.all_reduce(x @ weight, "sum", dist.group.WORLD)
        return functional.all_gather_tensor(summed.sin(), 0, dist.group.WORLD).mean()

    return lambda: forward(batch)


def same_seq(job: Job) -> Step:
    """A collective and a p2p op in flight with equal numbers on each of two groups, waited for in reverse."""
    groups = [dist.group.WORLD, dist.new_group(list(range(job.world)))]
    peer = job.rank ^ 1

    def step() -> torch.Tensor:
        works, buffers = [], []
        for index, group in enumerate(groups, start=1):
            summed = torch.ones(1000 * index, device=job.device)
            message = torch.ones(10 * index, device=job.device)
            works.append(dist.all_reduce(summed, group=group, async_op=True))
            works.append((dist.isend if job.rank < peer else dist.irecv)(message, peer, group=group))
            buffers += [summed, message]
        for work in reversed(works):
            work.wait()
        return torch.cat(buffers).sum()

    return step


def decode(job: Job) -> Step:
    """Data-parallel attention: reduce-scatter in pairs, then all-gather over all, as a CUDA graph on a GPU."""
    pair, _ = dist.new_subgroups(2)
    hidden = job.batch(8)
    shard, gathered = hidden.new_empty(4, job.width), hidden.new_empty(4 * job.world, job.width)

    def layer() -> torch.Tensor:
        dist.reduce_scatter_tensor(shard, hidden, group=pair, async_op=True).wait()
        dist.all_gather_into_tensor(gathered, shard)
        return gathered.mean()

    if job.device.type == "cpu":
        return layer
    layer()
    drain(job.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer()

    def step() -> torch.Tensor:
        graph.replay()
        return result

    return step


WORKLOADS = {f.__name__: f for f in (ddp, fsdp, tensor_parallel, pipeline, experts, compiled, same_seq, decode)}


def main(workloads: dict[str, Callable[[Job], Step]] = WORKLOADS) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--backend", choices=("gloo", "nccl", "nccl-lazy"), default="gloo")
    parser.add_argument("--eager", action="store_true", help="pass device_id to init_process_group")
    parser.add_argument("--lazy-init", action="store_true", help="set the default group's lazy_init option")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--width", type=int, default=256)
    args = parser.parse_args()

    job = Job(*start(args.backend, args.eager, args.lazy_init), args.width)
    step = workloads[args.workload](job)
    seconds, checksum = [], 0.0
    for _ in range(args.steps):
        began = time.perf_counter()
        checksum += step().item()
        drain(job.device)
        seconds.append(time.perf_counter() - began)
    if job.rank == 0:
        step_ms = round(statistics.median(seconds) * 1e3, 3)
        print(json.dumps({"workload": args.workload, "step_ms": step_ms, "checksum": checksum}), flush=True)
    del step  # a live CUDA graph keeps its communicators from being destroyed
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

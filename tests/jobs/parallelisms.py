"""Healthy jobs, one for each parallelism, in whose traces faults are planted. Same flags as workloads.py."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from workloads import Job, Step, ddp, experts, main, tensor_parallel, trainer


def hsdp(job: Job) -> Step:
    """FSDP2 in pairs, replicated over the pairs."""
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(job.device.type, (job.world // 2, 2), mesh_dim_names=("replicate", "shard"))
    model = job.mlp()
    for block in model:
        fully_shard(block, mesh=mesh)
    return trainer(fully_shard(model, mesh=mesh), job.batch())


def interleaved(job: Job) -> Step:
    """Interleaved 1F1B, with two stages on each rank."""
    from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

    modules, count = [job.mlp(1), job.mlp(1)], 2 * job.world
    stages = [PipelineStage(it, job.rank + at * job.world, count, job.device) for at, it in enumerate(modules)]
    schedule = ScheduleInterleaved1F1B(stages, count, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(nn.ModuleList(modules).parameters(), lr=1e-3)
    batch = job.batch(16 * job.world)
    dist.barrier()

    def step() -> torch.Tensor:
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        if job.rank == 0:
            schedule.step(batch)
        elif job.rank == job.world - 1:
            schedule.step(target=batch, losses=losses)
        else:
            schedule.step()
        optimizer.step()
        total = sum((loss.detach() for loss in losses), torch.zeros((), device=job.device))
        dist.broadcast(total, src=job.world - 1)
        return total

    return step


if __name__ == "__main__":
    main({job.__name__: job for job in (ddp, tensor_parallel, hsdp, interleaved, experts)})

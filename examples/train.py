"""A small FSDP job to try commtrace on. It uses GPUs if there are any, and shares them if there are too few.

commtrace record -o trace.msgpack -- torchrun --nproc-per-node 8 examples/train.py"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH, BLOCKS, STEPS = 256, 4, 10


def join() -> torch.device:
    gpus = torch.cuda.device_count()
    if gpus == 0:
        dist.init_process_group("gloo")
        return torch.device("cpu")
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        # NCCL takes two ranks on one GPU only if it believes that they are on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def main() -> None:
    device = join()
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    blocks = [nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(BLOCKS)]
    model = nn.Sequential(*blocks).to(device)
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(torch.randn(64, WIDTH, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        loss = loss.detach()
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item() / dist.get_world_size():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # gloo's threads outlive a group that a mesh holds, and abort if they free a tensor while Python shuts down.
    time.sleep(0.5)

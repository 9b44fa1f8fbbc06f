"""Two-rank jobs whose steps are easy to miscount. Each has 10 steps of 100 to 200 ms, and never calls the product.

torchrun --nproc-per-node 2 steps.py parameter_groups [--backend nccl]
"""

import argparse
import itertools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from common import drain, start


def optimizer() -> torch.optim.Optimizer:
    return torch.optim.SGD([torch.nn.Parameter(torch.ones(4))], lr=0.1)


def work(seconds: float, count: int = 4) -> None:
    time.sleep(seconds)
    dist.all_reduce(torch.zeros(count))


def parameter_groups() -> Callable[[], None]:
    """As DeepSpeed's ZeRO does: one optimizer, stepped once for each parameter group."""
    sgd = optimizer()

    def step() -> None:
        work(0.1)
        for _ in range(2):
            sgd.step()

    return step


def gathered_groups() -> Callable[[], None]:
    """The same, and each group's parameters are gathered as soon as it has stepped."""
    sgd = optimizer()

    def step() -> None:
        work(0.1)
        for _ in range(3):
            sgd.step()
            dist.all_gather_into_tensor(torch.zeros(8), torch.zeros(4))

    return step


def adversaries() -> Callable[[], None]:
    """A GAN: two optimizers, each after backward passes of its own."""
    players = [optimizer(), optimizer()]

    def step() -> None:
        for player in players:
            for _ in range(2):
                player.param_groups[0]["params"][0].sum().backward()
            work(0.05)
            player.step()

    return step


def local_steps() -> Callable[[], None]:
    """Local SGD, which averages after every fifth step and has no op in the others."""
    sgd, numbers = optimizer(), itertools.count(1)
    dist.broadcast(torch.zeros(4), 0)

    def step() -> None:
        time.sleep(0.1)
        sgd.step()
        if next(numbers) % 5 == 0:
            work(0)

    return step


def offloaded_groups() -> Callable[[], None]:
    """Two parameter groups, each of which takes longer to step than the rest of the step does."""
    sgd = optimizer()

    def step() -> None:
        work(0.02)
        for _ in range(2):
            sgd.step(lambda: time.sleep(0.04))

    return step


def varying_batches() -> Callable[[], None]:
    """Inference in which each step has another size, and ends by gathering the logits."""
    sizes = iter(range(8, 100, 7))

    def forward() -> None:
        size = next(sizes)
        for _ in range(20):
            work(0.005, size)
        dist.all_gather_into_tensor(torch.zeros(2 * size), torch.zeros(size))

    return forward


JOBS = {
    job.__name__: job
    for job in (parameter_groups, gathered_groups, adversaries, local_steps, offloaded_groups, varying_batches)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    args = parser.parse_args()
    _, _, device = start(args.backend)
    torch.set_default_device(device)
    run = JOBS[args.job]()
    for _ in range(10):
        run()
    drain(device)
    dist.barrier()
    dist.destroy_process_group()

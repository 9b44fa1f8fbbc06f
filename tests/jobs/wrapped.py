"""Jobs that communicate through a library's wrappers, on gloo. The comments name lines for the tests of call sites.

torchrun --nproc-per-node 2 wrapped.py NAME
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

STEPS = 3


def deepspeed() -> None:
    import deepspeed

    # It would first compile an op that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1 << 16, "allgather_bucket_size": 1 << 16},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)  # initialize
    for _ in range(STEPS):
        engine.backward(engine(torch.randn(4, 64)).square().mean())  # engine.backward
        engine.step()  # engine.step


def accelerate() -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(nn.Linear(64, 64))  # prepare

    def mean(value: torch.Tensor) -> torch.Tensor:
        return accelerator.reduce(value.detach(), "mean")  # helper

    for _ in range(STEPS):
        loss = model(torch.randn(4, 64)).square().mean()  # model
        accelerator.backward(loss)  # accelerator.backward
        accelerator.gather_for_metrics(loss.detach())  # gather
        mean(loss)  # first caller
        mean(loss.sqrt())  # second caller
    accelerator.wait_for_everyone()  # everyone


def megatron() -> None:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.model_parallel_config import ModelParallelConfig

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    config = ModelParallelConfig(tensor_model_parallel_size=2, use_cpu_initialization=True)
    common = {"config": config, "init_method": nn.init.normal_, "bias": False, "skip_bias_add": False}
    up = tensor_parallel.ColumnParallelLinear(64, 64, **common)
    down = tensor_parallel.RowParallelLinear(64, 64, input_is_parallel=True, **common)
    for _ in range(STEPS):
        hidden, _ = up(torch.randn(4, 1, 64, requires_grad=True))
        logits, _ = down(hidden)  # row
        loss = tensor_parallel.vocab_parallel_cross_entropy(logits.clone(), torch.zeros(4, 1).long())  # loss
        loss.mean().backward()  # loss.backward


dist.init_process_group("gloo")
{job.__name__: job for job in (deepspeed, accelerate, megatron)}[sys.argv[1]]()
dist.destroy_process_group()
time.sleep(0.2)  # for gloo to free its last tensor before Python shuts down

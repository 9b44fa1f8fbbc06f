"""Jobs on four ranks whose numbers go wrong, and healthy ones that look as if they did. See scenarios.py."""

import collections
import contextlib
import functools
import math
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

import commtrace
import scenarios

STEPS, BAD_STEP, BAD_RANK = 8, 5, 2
SCENARIOS = {}


def scenario(function, name=None, **options):
    SCENARIOS[name or function.__name__] = functools.partial(function, **options)
    return function


def batch(job, step, plant=None, rank=BAD_RANK, rows=16):
    """`plant` takes the place of one element, on one rank and in one step."""
    values = torch.randn(rows, job.width, generator=torch.Generator().manual_seed(1000 * step + job.rank))
    if plant is not None and (step, job.rank) == (BAD_STEP, rank):
        values[3, 4] = plant
    return values.to(job.device)


def checksum(model):
    parts = [getattr(it, "to_local", lambda it=it: it)().detach().cpu() for it in model.parameters()]
    return [it.numpy().tobytes().hex()[:4096] for it in parts]


def ddp(job):
    return DistributedDataParallel(job.mlp(2), bucket_cap_mb=0.02)


def ddp_with_views(job):
    model = DistributedDataParallel(job.mlp(2), bucket_cap_mb=0.02, gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return model


def fsdp(job, shape=None):
    model = job.mlp(2)
    mesh = init_device_mesh(job.device.type, shape or (job.world,), mesh_dim_names=("copy", "shard") if shape else None)
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def hsdp(job):
    return fsdp(job, (2, 2))


def train(job, wrap, plant=None, steps=STEPS, meddle=None, make=torch.optim.AdamW):
    model = wrap(job)
    optimizer = make(model.parameters(), lr=1e-2)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(job, step, plant)).square().mean().backward()  # the backward pass
        if meddle and (step, job.rank) == (steps - STEPS + BAD_STEP, BAD_RANK):
            meddle(model)
        optimizer.step()  # the optimizer's step
    return checksum(model)


def scale_one_gradient(model):
    list(model.parameters())[2].grad.mul_(-1)


for wrap in (ddp, ddp_with_views, fsdp, hsdp):
    scenario(train, wrap.__name__, wrap=wrap)
    scenario(train, f"{wrap.__name__}_inf", wrap=wrap, plant=math.inf)
    scenario(train, f"{wrap.__name__}_other", wrap=wrap, plant=0.25)
    scenario(train, f"{wrap.__name__}_apart", wrap=wrap, meddle=scale_one_gradient)
scenario(train, "ddp_apart_late", wrap=ddp, meddle=scale_one_gradient, steps=64)
scenario(train, "zero", wrap=ddp, make=lambda it, lr: ZeroRedundancyOptimizer(it, torch.optim.AdamW, lr=lr))
scenario(train, "nan_in_optimizer", wrap=fsdp, meddle=lambda it: next(it.parameters()).grad.fill_(math.nan))


@scenario
def pipeline(job, plant=None, rank=0):
    """The stages begin with the same parameters, and are no replicas."""
    model = job.mlp(1)
    example = torch.empty(8, job.width, device=job.device, requires_grad=True)
    stage = PipelineStage(model, job.rank, job.world, job.device, input_args=example, output_args=example)
    schedule = Schedule1F1B(stage, job.world, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(STEPS):
        optimizer.zero_grad()
        values = batch(job, step, plant, rank, rows=8 * job.world)
        given = {0: {"args": [values]}, job.world - 1: {"target": values}}.get(job.rank, {})
        schedule.step(*given.pop("args", []), **given)  # the schedule
        optimizer.step()
    return checksum(model)


scenario(pipeline, "pipeline_inf", plant=math.inf)
scenario(pipeline, "pipeline_inf_target", plant=math.inf, rank=3)
scenario(pipeline, "pipeline_other", plant=0.25)


@scenario
def scaled(job, fused=False, steps=30, breaks_at=None):
    """The scale begins too high, and grows so often that it keeps overflowing."""
    model = ddp(job)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=fused)
    scaler, overflows = torch.amp.GradScaler(job.device.type, init_scale=2.0**28, growth_interval=2), 0
    for step in range(steps):
        optimizer.zero_grad()
        values = batch(job, step) * (math.inf if breaks_at and step >= breaks_at and job.rank == BAD_RANK else 1)
        with torch.autocast(job.device.type, torch.float16):
            loss = model(values).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        before = scaler.get_scale()
        scaler.update()
        overflows += scaler.get_scale() < before
    return overflows


scenario(scaled, "scaled_fused", fused=True)
scenario(scaled, "scaled_never_settles", steps=2)
scenario(scaled, "scaled_broken", breaks_at=18)


@scenario
def skips_by_itself(job):
    model = ddp(job)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(batch(job, step, math.inf)).square().mean().backward()
        if all(it.grad.isfinite().all() for it in model.parameters()):
            optimizer.step()


@scenario
def masks(job):
    for step in range(STEPS):
        logits = batch(job, step)
        logits[:, job.rank :: 2] = -math.inf
        dist.all_gather([torch.empty_like(logits) for _ in range(job.world)], logits)
        dist.all_reduce(logits.clone(), dist.ReduceOp.MAX)
        dist.all_reduce(logits)
        best = torch.tensor([math.inf, -math.inf], device=job.device)
        dist.all_reduce(best, dist.ReduceOp.MIN)
        dist.broadcast(best if job.rank == 0 else best.fill_(math.nan), 0)
        commtrace.step()


@scenario
def overflow_in_sum(job):
    for step in range(STEPS):
        values = torch.full((64,), 8.0**step if job.rank in (1, 2) else 1.0).clamp(max=4e4)
        dist.all_reduce(values.half().to(job.device))  # the sum
        commtrace.step()


@scenario
def log_of_zero(job):
    """What enters is a negative infinity, at a line that had none before. The NaNs come later, and on all ranks."""
    for step in range(STEPS):
        logs = batch(job, step, 0.0).abs().log()
        dist.all_reduce(logs)  # the logarithms
        dist.all_reduce(logs - logs)
        commtrace.step()


@scenario
def by_hand(job, meddles=False, period=1, averages=False):
    """Data parallelism without DDP, of the gradients or else of the parameters."""
    model = job.mlp(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for step in range(12):
        optimizer.zero_grad()
        loss = model(batch(job, step)).square().mean()
        loss.backward()
        dist.all_reduce(loss.detach())
        for parameter in model.parameters() if not averages else ():
            dist.all_reduce(parameter.grad)
        if meddles and (step, job.rank) == (BAD_STEP, BAD_RANK):
            scale_one_gradient(model)
        optimizer.step()
        for parameter in model.parameters() if averages and (step + 1) % period == 0 else ():
            dist.all_reduce(parameter.data.div_(job.world))


scenario(by_hand, "by_hand_apart", meddles=True)
scenario(by_hand, "averaged_each_step", averages=True)
scenario(by_hand, "averaged_seldom", averages=True, period=5)


@scenario
def local_sgd(job, averages=True):
    model = ddp(job)
    pair, _ = dist.new_subgroups(2)
    model.register_comm_hook(post_localSGD_hook.PostLocalSGDState(None, pair, 3), post_localSGD_hook.post_localSGD_hook)
    optimizer, averager = torch.optim.SGD(model.parameters(), lr=1e-2), PeriodicModelAverager(4, warmup_steps=3)
    for step in range(16):
        optimizer.zero_grad()
        model(batch(job, step)).square().mean().backward()
        optimizer.step()
        if averages:
            averager.average_parameters(model.parameters())


scenario(local_sgd, "never_averaged", averages=False)


@scenario
def uneven_epochs(job):
    model = ddp(job)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for epoch in range(3):
        with model.join():
            for step in range(3 + job.rank):
                optimizer.zero_grad()
                model(batch(job, 10 * epoch + step)).square().mean().backward()
                optimizer.step()


@scenario
def with_objects(job):
    dist.all_gather_object([None] * job.world, [random.SystemRandom().random()] * (1 + job.rank))
    dist.all_reduce(batch(job, 0))


@contextlib.contextmanager
def faulty_library(job):
    """Gives a list. A function that is put in it is called with the next op's output, before the recorder sees that."""
    library, faults, key = torch.library.Library("c10d", "IMPL"), [], job.device.type.upper()
    # call_boxed keeps the GIL, and would deadlock with a thread of gloo's that needs it to destroy a Work.
    recent = collections.deque(maxlen=64)

    def kernel(original, keys, output, *args):
        result = original.call_boxed(keys, output, *args)
        recent.append(result)
        if not faults:
            return result
        *rest, work = result if isinstance(result, tuple) else [result]
        if work := dist.Work.unbox(work):
            work.wait()
        faults.pop()((output[0] if isinstance(output, list) else output).data)
        scenarios.drain(job.device)
        done = torch.futures.Future()
        done.set_result(None)
        work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
        return (*rest, work) if rest else work

    for name in ["allreduce_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_", "alltoall_base_", "recv_"]:
        original = torch.library.get_kernel(f"c10d::{name}", key)
        library.impl(name, functools.partial(kernel, original), key, with_keyset=True, allow_override=True)
    try:
        yield faults
    finally:
        library._destroy()


def damage(draw, swaps):
    def flip(tensor):
        memory = tensor.view(torch.uint8)
        memory[draw.randrange(len(memory))] ^= 1 << draw.randrange(8)

    def swap(tensor):
        values = tensor.cpu()
        a = draw.randrange(len(values))
        b = draw.choice((values != values[a]).nonzero().flatten().tolist())
        tensor[[a, b]] = tensor[[b, a]]

    return swap if swaps else flip


@scenario
def flips(job, kinds="all_reduce all_gather broadcast recv", steps=880, is_faulty=True):
    """In each step, one rank's output of one op is damaged: in every eleventh by a swap. Returns where, in order."""
    draw, planted = random.Random(7), []
    with faulty_library(job) as faults:
        for step in range(steps):
            kind, rank, seed = draw.choice(kinds.split()), draw.randrange(job.world), draw.random()
            dtype = draw.choice([torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.uint8])
            count = job.world * draw.choice([8, 13, 1000, 5003])
            source = 20 * torch.rand(count, generator=torch.Generator().manual_seed(step * job.world + job.rank))
            source, other = source.to(dtype).to(job.device), (rank + 1) % job.world
            dist.all_reduce(source.clone())
            if is_faulty and job.rank == rank:
                faults.append(damage(random.Random(seed), swaps=step % 11 == 10))
            if kind == "all_reduce":
                dist.all_reduce(source)  # all_reduce
            elif kind == "all_gather":
                dist.all_gather_into_tensor(source.new_empty(job.world * count), source)  # all_gather
            elif kind == "broadcast":
                dist.broadcast(source, other)  # broadcast
            elif kind == "reduce_scatter":
                dist.reduce_scatter_tensor(source.new_empty(count // job.world), source)  # reduce_scatter
            elif kind == "all_to_all":
                dist.all_to_all_single(torch.empty_like(source), source)  # all_to_all
            elif job.rank == rank:
                dist.recv(source, other)  # recv
            elif job.rank == other:
                dist.send(source, rank)
            planted.append([step, rank, kind])
            commtrace.step()
    return planted


scenario(flips, "lone_flips", kinds="reduce_scatter all_to_all", steps=220)
scenario(flips, "no_lone_flips", kinds="reduce_scatter all_to_all", steps=220, is_faulty=False)


@scenario
def writes_too_early(job):
    """Rank 2 has let the op finish, as far as its peers show, but has not waited for it."""
    other = dist.new_group()
    for step in range(STEPS):
        values = batch(job, step)
        work = dist.all_reduce(values, async_op=True)  # the race
        if job.rank != BAD_RANK:
            work.wait()
        dist.barrier(other)
        if (step, job.rank) == (BAD_STEP, BAD_RANK):
            values.add_(1)
        work.wait()
        commtrace.step()


@scenario
def sends_transposed(job):
    for step in range(STEPS):
        values = batch(job, step, rows=job.width)
        dist.broadcast(values.T if job.rank == BAD_RANK else values, 0)  # the transposed
        commtrace.step()


if __name__ == "__main__":
    scenarios.main(SCENARIOS)

"""Every form of op, on four ranks and mostly on the group of ranks 1 to 3, where group ranks are not global ones.

    torchrun --nproc-per-node 4 op_forms.py FOLDER gloo [--eager] [FORM...]

Each form is recorded by each hook into FOLDER/FORM/HOOK, and checks the results of its own ops.
"""

import argparse
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import commtrace
from common import drain, start


@dataclass
class Job:
    rank: int
    device: torch.device
    trio: dist.ProcessGroup

    def ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self.device)

    def many(self, *counts: int) -> list[torch.Tensor]:
        return [self.ones(count) for count in counts]

    def ddp(self, module: nn.Module | None = None, **options: object) -> nn.Module:
        return nn.parallel.DistributedDataParallel((module or nn.Linear(4, 4)).to(self.device), **options)


Form = Callable[[Job], None]
FORMS: dict[str, tuple[Form, tuple[str, ...], bool]] = {}


def form(*backends: str, everyone: bool = False) -> Callable[[Form], Form]:
    def register(program: Form) -> Form:
        FORMS[program.__name__] = (program, backends or ("gloo", "nccl"), everyone)
        return program

    return register


@form()
def reductions(job: Job) -> None:
    values = job.ones(6, dtype=torch.int64) * job.rank
    dist.all_reduce(values, dist.ReduceOp.MAX, job.trio)  # the maximum
    assert values.tolist() == [3] * 6
    with torch.inference_mode():
        dist.all_reduce(job.ones(2, 4, dtype=torch.bfloat16), group=job.trio, async_op=True).wait()
    dist.reduce(job.ones(5, dtype=torch.float64), 3, dist.ReduceOp.PRODUCT, job.trio)
    dist.broadcast(job.ones(7, dtype=torch.bool), 2, job.trio)
    dist.barrier(job.trio)


@form()
def gathers(job: Job) -> None:
    whole = job.ones(12)
    dist.all_gather_into_tensor(whole, whole.chunk(3)[job.rank - 1], job.trio)
    dist.all_gather(job.many(2, 2, 2), job.ones(2), job.trio)
    dist.reduce_scatter_tensor(job.ones(4), whole, dist.ReduceOp.MIN, job.trio)
    dist.reduce_scatter(job.ones(2), job.many(2, 2, 2), group=job.trio)
    dist.gather(job.ones(5), job.many(5, 5, 5) if job.rank == 2 else None, 2, job.trio)
    dist.scatter(job.ones(3), job.many(3, 3, 3) if job.rank == 3 else None, 3, job.trio)


@form()
def exchanges(job: Job) -> None:
    dist.all_to_all_single(job.ones(6), job.ones(6), group=job.trio)
    rows = job.rank - 1
    dist.all_to_all_single(job.ones(3 * rows, 4), job.ones(3, 4), [rows] * 3, [0, 1, 2], job.trio)


@form("nccl")
def uneven_lists(job: Job) -> None:
    dist.all_gather(job.many(1, 2, 3), job.ones(job.rank), job.trio)
    dist.reduce_scatter(job.ones(job.rank), job.many(1, 2, 3), group=job.trio)
    dist.all_to_all(job.many(*[job.rank] * 3), job.many(1, 2, 3), job.trio)


@form()
def objects(job: Job) -> None:
    gathered = [None] * 3
    dist.all_gather_object(gathered, job.rank, job.trio)
    assert gathered == [1, 2, 3]


@form()
def point_to_point(job: Job) -> None:
    if job.rank == 1:
        dist.send(job.ones(9, dtype=torch.int8), 3, job.trio, tag=5)
    elif job.rank == 3:
        dist.irecv(job.ones(9, dtype=torch.int8), 1, job.trio, tag=5).wait()


@form("gloo")
def any_source(job: Job) -> None:
    if job.rank == 3:
        dist.send(job.ones(2), 1, job.trio)
    elif job.rank == 1:
        assert dist.recv(job.ones(2), group=job.trio) == 3


@form()
def batches(job: Job) -> None:
    after, before = job.rank % 3 + 1, (job.rank + 1) % 3 + 1
    ring = [dist.P2POp(dist.isend, job.ones(3), after, job.trio), dist.P2POp(dist.irecv, job.ones(3), before, job.trio)]
    lone = {
        1: [dist.P2POp(dist.isend, job.ones(1), 2, job.trio)],
        2: [dist.P2POp(dist.irecv, job.ones(1), 1, job.trio)],
    }
    for batch in filter(None, [ring, lone.get(job.rank)]):
        for work in dist.batch_isend_irecv(batch):
            work.wait()


@form()
def coalesced(job: Job) -> None:
    for counts in ((2, 3), (4,)):
        with dist._coalescing_manager(job.trio, async_ops=True) as manager:
            for tensor in job.many(*counts):
                dist.all_reduce(tensor, group=job.trio)
        manager.wait()
    outputs = functional.all_gather_into_tensor_coalesced(job.many(1, 2), job.trio)
    assert [output.sum().item() for output in outputs] == [3, 6]


@form("nccl")
def coalescing_block(job: Job) -> None:
    with dist._coalescing_manager(job.trio, job.device, async_ops=True) as manager:
        dist.broadcast(job.ones(2), 1, job.trio, async_op=True)
        dist.broadcast(job.ones(3), 2, job.trio, async_op=True)
    manager.wait()


@form("gloo")
def gloo_only(job: Job) -> None:
    dist.all_gather_coalesced([job.many(1, 2) for _ in range(3)], job.many(1, 2), job.trio)
    dist.monitored_barrier(job.trio)
    dist.all_reduce(job.ones(4).to_sparse(), group=job.trio)


@form("gloo")
def from_a_later_torch(job: Job) -> None:
    torch.ops.c10d.exchange_(job.ones(5), job.trio.boxed())


@form()
def futures(job: Job) -> None:
    def issue() -> dist.Work:
        return dist.all_reduce(job.ones(1), group=job.trio, async_op=True)

    assert issue().get_future().wait()[0].item() == 3
    torch.futures.wait_all([issue().get_future(), issue().get_future()])
    called = threading.Event()
    issue().get_future().then(lambda _: called.set())
    called.wait()
    polled = issue()
    while not polled.is_completed():
        pass
    assert polled.is_completed()


@form()
def dropped(job: Job) -> None:
    dist.all_reduce(job.ones(1), group=job.trio, async_op=True)
    dist.barrier(job.trio)


@form("gloo")
def refused(job: Job) -> None:
    try:
        dist.all_gather(job.many(2, 2, 2), job.ones(3), job.trio)
    except (RuntimeError, ValueError):
        dist.barrier(job.trio)


@form()
def no_data(job: Job) -> None:
    dist.all_reduce(torch.ones(2, device="meta"), group=job.trio)
    with torch._subclasses.FakeTensorMode():
        functional.all_reduce(torch.ones(2), "sum", job.trio) + 1


@form(everyone=True)
def comm_hook(job: Job) -> None:
    model = job.ddp()
    model.register_comm_hook(None, allreduce_hook)
    for _ in range(3):
        model(job.ones(4)).sum().backward()


@form(everyone=True)
def static_graph(job: Job) -> None:
    model = job.ddp(static_graph=True)
    for _ in range(3):
        model(job.ones(4)).sum().backward()


@form(everyone=True)
def unused_parameters(job: Job) -> None:
    model = job.ddp(find_unused_parameters=True)
    for _ in range(2):
        model(job.ones(4)).sum().backward()


@form(everyone=True)
def joined(job: Job) -> None:
    model = job.ddp()
    with model.join():
        for _ in range(3 if job.rank else 2):
            model(job.ones(4)).sum().backward()


class Checkpointed(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(self[1], self[0](x), use_reentrant=True)


@form(everyone=True)
def reentrant(job: Job) -> None:
    model = job.ddp(Checkpointed(nn.Linear(4, 4), nn.Linear(4, 4)), bucket_cap_mb=1e-5)
    for _ in range(3):
        model(job.ones(4)).sum().backward()


@form(everyone=True)
def threads(job: Job) -> None:
    def save() -> None:
        torch.cuda.set_device(job.device) if job.device.type == "cuda" else None
        dist.all_reduce(job.ones(1))

    writer = threading.Thread(target=save, name="checkpoint")
    writer.start()
    writer.join()
    dist.all_reduce(job.ones(2))


@form(everyone=True)
def optimizers(job: Job) -> None:
    class Nesting(torch.optim.SGD):
        def step(self) -> None:
            inner.step()
            dist.all_reduce(job.ones(1))

    inner, second = (torch.optim.SGD([nn.Parameter(job.ones(1))]) for _ in range(2))
    outer = Nesting([nn.Parameter(job.ones(1))])
    for _ in range(3):
        outer.step()
        second.step()
    commtrace.step()


@form(everyone=True)
def graph_breaks(job: Job) -> None:
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def scaled(x: torch.Tensor) -> torch.Tensor:
        y = x * 2
        commtrace.step()
        dist.all_reduce(y, async_op=True).wait()
        return y + 1

    torch.compiler.reset()
    assert scaled(job.ones(1)).item() == 9
    assert len(graphs) == 2


@form("nccl", everyone=True)
def streams(job: Job) -> None:
    dist.all_reduce(job.ones(1))
    side, event, generic = torch.cuda.Stream(priority=-1), torch.cuda.Event(), torch.Event(job.device)
    event.record()
    side.wait_event(event)
    generic.record(side)
    generic.wait(torch.accelerator.current_stream())
    event.synchronize()
    side.synchronize()
    job.ones(1).item()  # the host reads a value
    for _ in range(100):
        side.wait_stream(torch.cuda.current_stream())


@form("nccl", everyone=True)
def captured(job: Job) -> None:
    values, graph, silent = job.ones(1), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    torch.cuda._sleep(10**8)
    dist.all_reduce(values)  # still in flight, and being polled, when the capture begins
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        dist.all_reduce(values, async_op=True).wait()
        threading.Event().wait(0.1)
        graph.capture_end()
    with torch.cuda.graph(silent):
        values += 1
    for launched in (graph, silent, graph):
        launched.replay()
    assert values.item() == (4 * 4 + 1) * 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("backend")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("forms", nargs="*")
    args = parser.parse_intermixed_args()
    rank, _, device = start(args.backend, args.eager)
    later = torch.library.Library("c10d", "FRAGMENT")
    later.define("exchange_(Tensor tensor, __torch__.torch.classes.c10d.ProcessGroup process_group) -> ()")
    later.impl("exchange_", lambda tensor, process_group: None, "CompositeExplicitAutograd")
    job = Job(rank, device, dist.new_group([1, 2, 3]))
    for name in args.forms or FORMS:
        program, backends, everyone = FORMS[name]
        for hook in ("native", "portable") if args.backend in backends else ():
            with commtrace.record(args.folder / name / hook, hook=hook):
                if everyone or rank > 0:
                    program(job)
                drain(device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

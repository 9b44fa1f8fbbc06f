"""Ways to capture and launch a CUDA graph that computes between its ops. It prints a checksum of all launches."""

import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from cuda.bindings import driver, runtime

from common import start

LAUNCHES = 24
way = sys.argv[1]
rank, world, device = start("nccl")
numbers, total = torch.ones(256, device=device), torch.zeros(256, device=device)
gate, stream = torch.ones(1, dtype=torch.int32, device=device), torch.cuda.Stream()


def compute(units):
    torch.cuda._sleep(units * 10_000_000)  # 5 ms each, at 2 GHz


def body(noise=lambda: None):
    """Computes for 1, 2, 3 and 1 units. The third of those runs beside the second op."""
    compute(1)
    noise()
    dist.all_reduce(numbers, dist.ReduceOp.AVG)
    if way == "stuck" and rank == 1:
        driver.cuStreamWaitValue32(torch.cuda.current_stream().cuda_stream, gate.data_ptr(), 1, 1)
    compute(2)
    work = dist.all_reduce(numbers, dist.ReduceOp.MAX, async_op=True)
    compute(3)
    work.wait()
    compute(1)
    total.add_(numbers)


def by_torch(**options):
    graph = torch.cuda.CUDAGraph(**options)
    with torch.cuda.graph(graph):
        body(numbers.normal_)
    return graph


def changed():
    """The job adds a node, which a copy from the capture would lack."""
    graph = by_torch(keep_graph=True)
    _, _, count = driver.cuGraphGetNodes(graph.raw_cuda_graph())
    _, nodes, _ = driver.cuGraphGetNodes(graph.raw_cuda_graph(), count)
    clear = driver.CUDA_MEMSET_NODE_PARAMS()
    clear.dst, clear.elementSize, clear.width, clear.height = total.data_ptr(), 4, 128, 1
    context = driver.cuCtxGetCurrent()[1]
    assert not driver.cuGraphAddMemsetNode(graph.raw_cuda_graph(), nodes, count, clear, context)[0]
    return graph.replay


def allocating():
    """The driver copies no graph that allocates memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, memory = driver.cuMemAllocAsync(1024, torch.cuda.current_stream().cuda_stream)
        body(numbers.normal_)
        driver.cuMemFreeAsync(memory, torch.cuda.current_stream().cuda_stream)
    return graph.replay


def by_bindings():
    with torch.cuda.stream(stream):
        runtime.cudaStreamBeginCapture(stream.cuda_stream, runtime.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed)
        body()
        _, graph = runtime.cudaStreamEndCapture(stream=stream.cuda_stream)
    _, ready = runtime.cudaGraphInstantiate(graph, 0)
    runtime.cudaGraphDestroy(graph)
    clean_up.append(lambda: runtime.cudaGraphExecDestroy(ready))
    return lambda: runtime.cudaGraphLaunch(ready, stream=0)


def piecewise():
    pieces = [by_torch(), by_torch()]
    return lambda: (pieces[0].replay(), compute(2), pieces[1].replay())


def reduce_overhead():
    weight = torch.randn(4096, 4096, device=device) / 64

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def forward(x):
        for _ in range(2):
            x = functional.all_reduce((x @ weight @ weight)[:1], "avg", dist.group.WORLD) + x
        return x[0, :256]

    clean_up.append(torch.compiler.reset)
    return lambda: total.add_(forward(weight))


WAYS = {it.__name__: it for it in (changed, allocating, by_bindings, piecewise, reduce_overhead)}
clean_up = []
body()
torch.cuda.synchronize()
launch = WAYS.get(way, lambda: by_torch().replay)()
with torch.no_grad():
    for number in range(LAUNCHES):
        if way == "stuck" and number == 1:
            gate.zero_()
        launch()
        torch.cuda.synchronize()
if rank == 0:
    print((total.double().sum() + torch.randn((), device=device)).item())
del launch
for action in clean_up:
    action()
dist.destroy_process_group()

"""Ops on two ranks whose buffers are known. Each job returns what its ops' inputs and outputs should be found to hold.

Tensors are made on the host and copied, so that these run on the stand-in too. See scenarios.py.
"""

import math

import torch
import torch.distributed as dist

import commtrace
import scenarios

PRIME = 0x9E3779B97F4C807
INTEGERS = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64"
FLOATS = "float16 bfloat16 float32 float64 complex32 complex64 complex128 float4_e2m1fn_x2"
SMALL_FLOATS = "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
FLOAT4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def expected(*tensors):
    """By the format's definition, from tensors on the host."""
    flat = torch.cat([bytes_of(tensor) for tensor in tensors])
    dtype, number = tensors[0].dtype, int.from_bytes(flat.numpy().tobytes(), "little")
    found = {"hash": number % PRIME, "strided": any(not it.is_contiguous() for it in tensors)}
    if dtype == torch.float4_e2m1fn_x2:
        found["max_abs"] = max(FLOAT4[byte >> shift & 7] for byte in flat.unique().tolist() for shift in (0, 4))
    elif dtype.is_floating_point or dtype.is_complex:
        values = flat.view(dtype.to_real()).double()
        counts = {"nan": values.isnan(), "pos_inf": values == math.inf, "neg_inf": values == -math.inf}
        found |= {name: int(places.sum()) for name, places in counts.items()}
        found["max_abs"] = float(values.nan_to_num(0, 0, 0).abs().max())
    else:
        values = flat.view(torch.uint8 if dtype == torch.bool else dtype).numpy()
        found["max_abs"] = float(max(abs(int(values.min())), int(values.max())))
    return {name: value for name, value in found.items() if value or name == "hash"}


def bytes_of(tensor):
    size = tensor.element_size()
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    strides = [stride * size for stride in tensor.stride()]
    return memory.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size).flatten().clone()


def looked_at(job, memory, view):
    """Passes a view of some bytes to a custom op, which takes any dtype on any backend."""
    on_device = memory.to(job.device)
    with commtrace.custom_op("look", like="all_to_all", input=view(on_device)):
        pass
    return {"input": expected(view(memory))}


def noise(count, finite):
    """With 6 bits in each byte, no float has the highest exponent. Some still get a sign."""
    memory = torch.randint(256, (count,), dtype=torch.uint8)
    return (memory & 0xBF) | 1 if finite else memory


def dtypes(job):
    results = []
    for name in f"{INTEGERS} {FLOATS} {SMALL_FLOATS}".split():
        dtype = getattr(torch, name)
        for count, finite in [(1, True), (4099, True), (20011, False)]:
            memory = noise((count + 1) * dtype.itemsize, finite) % (2 if name == "bool" else 255)
            results.append(looked_at(job, memory, lambda it, dtype=dtype: it.view(dtype)[1:]))
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2):
        values = torch.tensor([1, -math.inf, math.nan, -3, math.inf, -math.inf, 0, 0] * 700).to(dtype)
        results.append(looked_at(job, values.view(torch.uint8), lambda it, dtype=dtype: it.view(dtype)))
    return results


def layouts(job):
    memory = noise(4 * 6 * 10 * 14 * 8, finite=False)
    views = [
        lambda it: it.permute(3, 1, 0, 2),
        lambda it: it[:, 1:5, ::3, 2:9],
        lambda it: it[..., 0],
        lambda it: it[1, 2, 3, :1].expand(5, 7),
        lambda it: it[1, 2, 3, 4],
        lambda it: it[1:2].transpose(0, 1),
    ]
    return [
        looked_at(job, memory, lambda it, dtype=dtype, view=view: view(it.view(dtype).view(4, 6, 10, -1)))
        for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.complex128)
        for view in views
    ]


def sizes(job):
    """Around a vector, a tile and a whole grid of the kernel, from each place in a vector."""
    memory = noise(20 << 20, finite=True)
    spans = [(start, count) for start in (0, 1, 15) for count in (1, 15, 16, 17, 4096, 16383, 16384, 16385, 70_001)]
    spans += [(0, 20 << 20), (3, (9 << 20) + 5)]
    return [looked_at(job, memory[: a + n], lambda it, a=a: it[a:].view(torch.int8)) for a, n in spans]


def ramp(rank, count=5000):
    return torch.arange(count, dtype=torch.float32) * (rank + 1)


def collectives(job):
    own, both, results = ramp(job.rank), [ramp(0), ramp(1)], []
    total = both[0] + both[1]

    def on_device(tensor):
        return tensor.clone().to(job.device)

    def note(input=None, output=None):
        sides = {"input": input, "output": output}
        results.append({side: expected(*tensors) for side, tensors in sides.items() if tensors is not None})

    for is_async in (False, True):

        def finish(work, *buffers):
            """The job is free to overwrite its buffers at once."""
            if work:
                work.wait()
            for buffer in buffers:
                buffer.copy_(torch.full(buffer.shape, -1.0))

        finish(dist.all_reduce(it := on_device(own), async_op=is_async), it)
        note([own], [total])
        finish(dist.broadcast(it := on_device(own), 1, async_op=is_async), it)
        note(*([[own], None] if job.rank == 1 else [None, [both[1]]]))
        finish(dist.reduce(it := on_device(own), 0, async_op=is_async), it)
        note([own], [total] if job.rank == 0 else None)
        whole = on_device(torch.cat([own, own]))
        finish(dist.all_gather_into_tensor(whole, whole.chunk(2)[job.rank], async_op=is_async), whole)
        note([own], both)
        half = on_device(own[:2500])
        finish(dist.reduce_scatter_tensor(half, it := on_device(own), async_op=is_async), half, it)
        note([own], [total.chunk(2)[job.rank]])
        parts = [on_device(own), on_device(own)]
        finish(dist.all_gather(parts, on_device(own), async_op=is_async), *parts)
        note([own], both)
        finish(dist.all_to_all_single(it := on_device(own), on_device(own), async_op=is_async), it)
        note([own], [part.chunk(2)[job.rank] for part in both])

    sent, received = on_device(own), on_device(own)
    batch = [dist.P2POp(dist.isend, sent, 1 - job.rank), dist.P2POp(dist.irecv, received, 1 - job.rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    received.copy_(own)
    note([own])
    note(None, [both[1 - job.rank]])
    with dist._coalescing_manager():
        dist.all_reduce(on_device(own))
        dist.all_reduce(on_device(own[:7]))
    note([own], [total])
    note([own[:7]], [total[:7]])

    it = on_device(own)
    future = dist.all_reduce(it, async_op=True).get_future()
    future.then(lambda _: it.copy_(own)).wait()
    note([own], [total])

    with commtrace.custom_op("late", like="all_reduce", input=it, output=it, async_op=True) as op:
        work = dist.all_reduce(it, async_op=True)
    op.follow(work).wait()
    note([own], [total])
    return results


def chained(job):
    """NCCL runs a group's ops in order, so the second may take the first one's output without a wait."""
    own, total = ramp(job.rank, 1 << 20), ramp(2, 1 << 20)
    source, half, whole = (it.to(job.device) for it in (own, torch.zeros(1 << 19), torch.zeros(1 << 20)))
    first = dist.reduce_scatter_tensor(half, source, async_op=True)
    second = dist.all_gather_into_tensor(whole, half, async_op=True)
    first.wait(), second.wait()
    part = expected(total.chunk(2)[job.rank])
    return [{"input": expected(own), "output": part}, {"input": part, "output": expected(total)}]


def graph(job):
    """The host runs ahead of the launches, and each has other values."""
    values, results = ramp(job.rank).to(job.device), []
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        dist.all_reduce(values)
        dist.all_reduce(values, async_op=True).wait()
        values.div_(4).add_(1)
    before = ramp(job.rank)
    for launch in range(200):
        captured.replay()
        once = ramp(2) if launch == 0 else 2 * before
        results += [{"input": expected(before), "output": expected(once)}]
        results += [{"input": expected(once), "output": expected(2 * once)}]
        before = once / 2 + 1
    return results


if __name__ == "__main__":
    scenarios.main({it.__name__: it for it in (dtypes, layouts, sizes, collectives, chained, graph)})

"""What `record --data` costs on a GPU: the kernel's rate beside a copy's, and the time that it adds to a Llama's step.

python benchmarks/data.py kernel
python benchmarks/data.py llama [--wrap ddp|fsdp] [--ranks 1] [--tokens 8192] [--dtype float32] [--rounds 3]
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import commtrace
import jobs
from common import start

POOL_BYTES = 2 << 30
"""Each launch goes through all of it, so that nothing is read from a cache."""
FIRST_STEPS, PERIOD = 32, 16
"""The steps that all sample the parameters, and then those of which one does."""


def graph_of(work: Callable[[torch.Tensor, torch.Tensor], object], pairs: list[tuple[torch.Tensor, ...]]) -> Any:
    """In a graph, the host's pace does not count."""
    work(*pairs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for pair in pairs:
            work(*pair)
    return graph


def milliseconds(graph: Any) -> float:
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began.record()
    graph.replay()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended))


def read(source: torch.Tensor, _target: torch.Tensor) -> None:
    with commtrace.custom_op("read", input=source):
        pass


def kernel() -> None:
    start("nccl")
    sources, targets = (torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2))
    print(
        "| dtype | MiB | Kernel, GB/s read | Copy, GB/s copied | Of that | Of its reads and writes |\n|---|"
        + "--:|" * 5
    )
    with tempfile.TemporaryDirectory() as folder, commtrace.record(folder, data=True, timing="off"):
        for dtype in (torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int64):
            for part in sources.view(dtype).chunk(16):
                part.copy_(torch.randn(len(part), device="cuda") * 20)
            for mebibytes in (16, 64, 256, 1024):
                count = (mebibytes << 20) // dtype.itemsize
                pairs = list(zip(sources.view(dtype).split(count), targets.view(dtype).split(count), strict=True))
                graphs = [graph_of(work, pairs) for work in (read, lambda source, target: target.copy_(source))]
                rounds = [[milliseconds(graph) for graph in graphs] for _ in range(15)]
                ours, copy = (POOL_BYTES / statistics.median(times) / 1e6 for times in zip(*rounds, strict=True))
                name = str(dtype).removeprefix("torch.")
                print(
                    f"| {name} | {mebibytes} | {ours:,.0f} | {copy:,.0f} | {ours / copy:.0%} | {ours / copy / 2:.0%} |"
                )


def trainer(wrap: str, tokens: int, dtype: str) -> Callable[[], float]:
    """A Llama of 1.1 billion parameters in `dtype`, under autocast. Gives a step's time in ms."""
    from transformers import LlamaConfig, LlamaForCausalLM

    _, _, device = start("nccl")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    with device:
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32000, num_hidden_layers=16, use_cache=False, **sizes))
    model.to(getattr(torch, dtype))
    if wrap == "fsdp":
        for module in (*model.model.layers, model):
            torch.distributed.fsdp.fully_shard(module)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    batch = torch.randint(32000, (tokens // 2048, 2048), device=device)

    def step() -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        dist.all_reduce(loss.detach())
        optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3

    return step


def llama(wrap: str, tokens: int, dtype: str, rounds: int) -> str:
    step = trainer(wrap, tokens, dtype)

    def recorded(steps: int, data: bool) -> list[float]:
        with tempfile.TemporaryDirectory() as folder, commtrace.record(folder, data=data):
            return [step() for _ in range(steps)]

    recorded(PERIOD, data=False)
    bases, firsts, laters = [], [], []
    plain = statistics.mean(recorded(FIRST_STEPS + PERIOD, data=False)[-PERIOD:])
    for _ in range(rounds):
        times = recorded(FIRST_STEPS + PERIOD, data=True)
        before, plain = plain, statistics.mean(recorded(FIRST_STEPS + PERIOD, data=False)[-PERIOD:])
        bases.append((before + plain) / 2)
        firsts.append(statistics.mean(times[FIRST_STEPS - PERIOD : FIRST_STEPS]) / bases[-1] - 1)
        laters.append(statistics.mean(times[-PERIOD:]) / bases[-1] - 1)
    later, first = (
        f"{statistics.mean(it):+.2%} (SE {statistics.stdev(it) / rounds**0.5:.2%})" for it in (laters, firsts)
    )
    return f"{wrap}, {dtype}, {tokens} tokens: {statistics.mean(bases):.1f} ms; --data adds {later}, at first {first}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("kernel", "llama"))
    parser.add_argument("--wrap", choices=("ddp", "fsdp"), default="ddp")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.what == "kernel":
        jobs.fork_ranks(kernel, 1, "nccl")
    else:
        print(
            jobs.fork_ranks(
                functools.partial(llama, args.wrap, args.tokens, args.dtype, args.rounds), args.ranks, "nccl"
            )
        )


if __name__ == "__main__":
    main()

"""Jobs in the manner of tests/jobs/workloads.py whose compute matters: decoding, and training a small Llama."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import commtrace
import workloads
from workloads import Job, Step

LAYERS, TOKENS = 32, 8


def _layers(job: Job, rows: int, layers: int) -> Step:
    """A tensor-parallel transformer's pass, with two all-reduces a layer."""
    width = 2 * job.width

    def weight(inputs: int, outputs: int) -> torch.Tensor:
        return torch.randn(outputs, inputs, device=job.device, dtype=torch.bfloat16) / inputs**0.5

    shapes = [(width, 3 * width), (width, width), (width, 8 * width), (4 * width, width)]
    weights, start = [[weight(*shape) for shape in shapes] for _ in range(4)], weight(width, rows)

    @torch.no_grad()
    def step() -> torch.Tensor:
        hidden = start
        for layer in range(layers):
            qkv, out, up, down = weights[layer % len(weights)]
            query, key, value = F.linear(F.rms_norm(hidden, (width,)), qkv).chunk(3, dim=-1)
            attended = F.linear((query * key).softmax(dim=-1) * value, out)
            dist.all_reduce(attended[:8])
            hidden = hidden + attended
            gate, inner = F.linear(F.rms_norm(hidden, (width,)), up).chunk(2, dim=-1)
            mixed = F.linear(F.silu(gate) * inner, down)
            dist.all_reduce(mixed[:8])
            hidden = hidden + mixed
        return hidden[0].argmax()

    return step


def _captured(job: Job, step: Step) -> Step:
    step()
    workloads.drain(job.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def launch() -> torch.Tensor:
        graph.replay()
        return result

    return launch


def eager_decode(job: Job) -> Step:
    """64 small all-reduces, at the host's pace."""
    return _layers(job, 8, LAYERS)


def graph_decode(job: Job) -> Step:
    """The same in a CUDA graph."""
    return _captured(job, eager_decode(job))


def graph_compute(job: Job) -> Step:
    """A CUDA graph of large matrix products, with 8 small all-reduces between them."""
    return _captured(job, _layers(job, 32 * job.width, 4))


def preload() -> None:
    """Import before the ranks are forked what would cost each of them seconds."""
    from transformers import LlamaForCausalLM  # noqa: F401


def _llama(job: Job) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": job.width, "intermediate_size": 2 * job.width, "num_attention_heads": 8}
    torch.manual_seed(0)
    with job.device:
        return LlamaForCausalLM(LlamaConfig(vocab_size=4096, num_hidden_layers=8, **sizes))


def generate(job: Job) -> Step:
    """A step is one call of transformers' tensor-parallel `generate`."""
    model = _llama(job)
    os.environ["LOCAL_RANK"] = str(job.device.index or 0)  # which transformers takes for the GPU's index
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
        model.config.save_pretrained(folder)
        mesh = dist.init_device_mesh(job.device.type, (job.world,), mesh_dim_names=("tp",))
        model = type(model).from_pretrained(folder, tp_plan="auto", device_mesh=mesh)
    if job.world == 1:  # then transformers leaves it on the CPU
        model.to(job.device)
    assert model.device.type == job.device.type
    prompt = torch.arange(16, device=job.device)[None]

    def step() -> torch.Tensor:
        tokens = model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False, pad_token_id=0)
        dist.broadcast(tokens, 0)  # on one rank, the only op
        commtrace.step()
        return tokens[0, -1]

    return step


def _trained(job: Job, wrap: Callable[[Any], Any]) -> Step:
    model, tokens = wrap(_llama(job)), torch.randint(4096, (4, 256), device=job.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(job.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        loss = loss.detach()
        dist.all_reduce(loss, dist.ReduceOp.AVG)  # for FSDP2 on one rank, the only op
        optimizer.step()
        return loss

    return step


def llama_ddp(job: Job) -> Step:
    return _trained(job, torch.nn.parallel.DistributedDataParallel)


def llama_fsdp(job: Job) -> Step:
    from torch.distributed.fsdp import fully_shard

    def shard(model: Any) -> Any:
        mesh = dist.init_device_mesh(job.device.type, (job.world,))
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return _trained(job, shard)


MODELS = {it.__name__: it for it in (graph_compute, graph_decode, eager_decode, generate, llama_ddp, llama_fsdp)}

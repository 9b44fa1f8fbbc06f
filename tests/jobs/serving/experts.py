"""Dispatches and combines through DeepEP's and FlashInfer's own Python, with doubles for their compiled parts.

experts.py healthy|skips_combine
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import surroundings  # noqa: F401
import torch
import torch.distributed as dist

HIDDEN, TOP_K, EXPERTS = 128, 4, 8


def import_deep_ep():
    """Without its `__init__`, which checks NCCL and sets up a compiler."""
    sys.modules["deep_ep"] = importlib.util.module_from_spec(importlib.machinery.PathFinder.find_spec("deep_ep"))
    return [importlib.import_module(f"deep_ep.buffers.{name}") for name in ("legacy", "elastic")]


class Runtime(MagicMock):
    """The compiled buffer. Its kernels wait for all ranks, and move nothing."""

    def kernel(self, is_async, has_hook=False):
        """Its event and its hook."""

        def meet():
            dist.all_reduce(signal, group=peers)

        if has_hook:
            return None, meet
        if not is_async:
            return meet(), None
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            meet()
            done = side.record_event()
        return SimpleNamespace(current_stream_wait=lambda: torch.cuda.current_stream().wait_event(done)), None

    def get_num_rdma_ranks(self):
        return 1

    def get_comm_stream(self):
        return side

    def get_local_device_id(self):
        return 0

    get_local_ipc_handle = get_local_nvshmem_unique_id = get_local_device_id

    def intranode_dispatch(self, x, *arguments):
        return x, *[None] * 9, self.kernel(arguments[-2])[0]

    def intranode_combine(self, x, *arguments):
        return x, None, self.kernel(arguments[-2])[0]

    def low_latency_dispatch(self, x, *arguments):
        return x, *[None] * 4, *self.kernel(*arguments[-2:])

    def low_latency_combine(self, x, *arguments):
        return x, *self.kernel(*arguments[9:11])

    def dispatch(self, x, _scales, topk_idx, *_arguments):
        return x, *[None] * 3, topk_idx, *[None] * 10, self.kernel(True)[0]

    def combine(self, x, *arguments):
        return x, None, self.kernel(arguments[-3])[0]


def normal(buffer, x, experts, skips):
    layout = dict.fromkeys(["num_tokens_per_rank", "is_token_in_rank", "num_tokens_per_expert"], experts)
    received, *_, handle, event = buffer.dispatch(x, topk_idx=experts, async_finish=True, **layout)
    event.current_stream_wait()
    if not skips:
        buffer.combine(received, handle)  # combine


def low_latency(buffer, x, experts):
    received, _, handle, _, hook = buffer.low_latency_dispatch(x, experts, 16, EXPERTS, return_recv_hook=True)
    hook()
    _, event, _ = buffer.low_latency_combine(received[0], experts, None, handle, async_finish=True)
    with event:
        pass


def elastic(module, x, experts):
    buffer = module.ElasticBuffer.__new__(module.ElasticBuffer)
    vars(buffer).update(group=dist.group.WORLD, runtime=Runtime(), num_allocated_qps=1, deterministic=False)
    buffer.num_max_tokens_per_rank, launch = 16, {"num_sms": 2, "num_qps": 1}
    received, *_, handle, event = buffer.dispatch(x, experts, async_with_compute_stream=True, **launch)
    event.current_stream_wait()
    buffer.combine(received, handle, **launch)


def flashinfer(x, experts):
    from flashinfer import moe_ep
    from flashinfer.moe_ep.backends.split.comm.nvlink_two_sided import kernels

    kernels.prepare = lambda *_args, **_options: [experts] * 8
    exchange = moe_ep.NVLinkTwoSidedAlltoAll.__new__(moe_ep.NVLinkTwoSidedAlltoAll)
    exchange.is_platform_supported = lambda: True
    bootstrap = moe_ep.BootstrapConfig(2, dist.get_rank(), process_group=dist.group.WORLD)
    moe_ep.MoEEpCommunication.__init__(
        exchange, bootstrap, moe_ep.MoEEpCommParams(EXPERTS, TOP_K, 16, HIDDEN, None, None, EXPERTS)
    )
    vars(exchange).update(_workspace=x, _prepare_workspace=x, _state=None)
    exchange._alltoallv = lambda _source, target, *_: (dist.all_reduce(signal, group=peers), target)[1]
    exchange.combine(exchange.dispatch(x, experts).hidden_states)


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo")
    peers, side, signal = dist.new_group(backend="nccl"), torch.cuda.Stream(), torch.empty(1, device="cuda")
    dist.all_reduce(signal, group=peers)
    legacy, newer = import_deep_ep()
    legacy._C.Buffer, legacy.Config, legacy.check_nvlink_connections = lambda *_: Runtime(), MagicMock(), id
    buffer = legacy.Buffer(dist.group.WORLD, low_latency_mode=True)
    # The ranks have different numbers of tokens.
    x = torch.empty(3 + rank, HIDDEN, dtype=torch.bfloat16, device="cuda")
    experts = torch.empty(3 + rank, TOP_K, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        low_latency(buffer, x, experts)
    graph.replay()
    low_latency(buffer, x, experts)
    elastic(newer, x, experts)
    flashinfer(x, experts)
    for turn in range(5):
        normal(buffer, x, experts, skips=sys.argv[1] == "skips_combine" and (rank, turn) == (1, 3))
    torch.cuda.synchronize()
    dist.barrier()
    dist.destroy_process_group()

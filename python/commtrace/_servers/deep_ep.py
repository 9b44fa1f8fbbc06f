"""The adapters for DeepEP, and for UCCL-EP, which installs its own `deep_ep` with the interface of DeepEP 1."""

from typing import Any

import torch

from commtrace._servers.adapter import Adapter
from commtrace._servers.experts import Exchange, event_wait, exchange
from commtrace._servers.kernels import unrecorded

ELASTIC = "deep_ep.buffers.elastic"


def _normal(buffer: Any, x: Any, topk_idx: Any, is_async: bool) -> Exchange:
    return Exchange(buffer.group, x, topk_idx, per_rank=True, stream=buffer.get_comm_stream if is_async else None)


def _low_latency(buffer: Any, x: Any, topk_idx: Any, use_fp8: bool, is_async: bool, has_hook: bool) -> Exchange:
    dtype, stream = torch.float8_e4m3fn if use_fp8 else None, buffer.get_comm_stream if is_async else None
    return Exchange(buffer.group, x, topk_idx, dtype=dtype, stream=stream, has_hook=has_hook)


def _buffer(module: str) -> list[Adapter]:
    readers: dict[str, Any] = {
        "dispatch": lambda self, x, topk_idx, async_finish: _normal(self, x, topk_idx, async_finish),
        "combine": lambda self, x, async_finish: _normal(self, x, None, async_finish),
        "low_latency_dispatch": lambda self, x, topk_idx, use_fp8, async_finish, return_recv_hook: _low_latency(
            self, x, topk_idx, use_fp8, async_finish, return_recv_hook
        ),
        "low_latency_combine": lambda self, x, topk_idx, async_finish, return_recv_hook: _low_latency(
            self, x, topk_idx, False, async_finish, return_recv_hook
        ),
    }
    return [exchange(module, f"Buffer.{method}", f"deep_ep::{method}", read) for method, read in readers.items()]


def _waits(module: str) -> list[Adapter]:
    return [event_wait(module, f"EventOverlap.{method}") for method in ("current_stream_wait", "__exit__")]


ADAPTERS: list[Adapter] = [
    *_buffer("deep_ep.buffer"),
    *_waits("deep_ep.buffer"),
    *_buffer("deep_ep.buffers.legacy"),
    *_waits("deep_ep.utils.event"),
    exchange(
        ELASTIC,
        "ElasticBuffer.dispatch",
        "deep_ep::dispatch",
        lambda self, x, topk_idx, handle, async_with_compute_stream: _normal(
            self, x, topk_idx if handle is None else handle.topk_idx, async_with_compute_stream
        ),
    ),
    # Its input may be padded, and it sends back as much as the dispatch has sent.
    exchange(
        ELASTIC,
        "ElasticBuffer.combine",
        "deep_ep::combine",
        lambda self, x, handle, async_with_compute_stream: _normal(self, x, handle.topk_idx, async_with_compute_stream),
    ),
    *unrecorded(ELASTIC, *(f"ElasticBuffer.{method}" for method in ("all_gather", "barrier", "pp_recv", "pp_send"))),
]

"""SGLang's schedulers, with their own groups, communicators, request receiver and loop, around a small model.

sglang_server.py SCENARIO
"""

import argparse
import os
import threading
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import surroundings  # noqa: F401
import torch
import zmq
from sglang.srt import runtime_context
from sglang.srt.distributed import parallel_state, tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from sglang.srt.layers import dp_attention
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.runner_backend.breakable_cuda_graph_backend import BreakableCudaGraphBackend
from sglang.srt.server_args import ServerArgs

LAYERS, HIDDEN, DECODES = 3, 64, 6
REQUESTS = [("EXTEND", 40), ("MIXED", 8), *[("DECODE", 2)] * DECODES, ("PAUSE", 0), ("IDLE", 2), ("STOP", 0)]
"""Each makes one batch, of so many tokens."""


def start(**options):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(rank)
    arguments = ServerArgs(model_path="dummy", tp_size=size, disable_overlap_schedule=True, **options)
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank, gpu_id=rank))
    parallel_state.set_custom_all_reduce(False)
    parallel_state.init_distributed_environment(size, rank, "env://", rank)
    parallel_state.initialize_model_parallel()
    dp_attention.initialize_dp_attention(arguments)
    return rank


def model(hidden):
    for _ in range(LAYERS):
        hidden = tensor_model_parallel_all_reduce(hidden)  # layer
    return hidden


def attention(hidden):
    """What follows data-parallel attention: every rank gets all ranks' tokens."""
    tokens = hidden.new_empty(len(hidden) * runtime_context.get_parallel().attn_dp_size, HIDDEN)
    batch = SimpleNamespace(dp_padding_mode=dp_attention.DpPaddingMode.MAX_LEN)
    dp_attention.dp_gather_partial(tokens, hidden, batch)  # gather
    return tokens


class Worker:
    """Runs two tokens from a full graph, eight from a piecewise one, and all else eagerly."""

    def __init__(self, rank, forward, is_eager):
        self.rank, self.forward, self.is_eager, self.graphs = rank, forward, is_eager, {}
        for tokens in (2, 8):
            graph, hidden = torch.cuda.CUDAGraph(), torch.empty(tokens, HIDDEN, device="cuda")
            with parallel_state.graph_capture() as context, torch.cuda.graph(graph, stream=context.stream):
                self.graphs[tokens] = (graph, forward(hidden))
        self.pieces = BreakableCudaGraphBackend.__new__(BreakableCudaGraphBackend)
        vars(self.pieces).update(_enable_hicache_event_capture=False)
        self.pieces._graphs, self.pieces._outputs = ({8: part} for part in self.graphs[8])

    def forward_batch_generation(self, batch, **_options):
        tokens = batch.batch_size()
        has_graph = tokens in self.graphs and not self.is_eager(batch)
        if not has_graph:
            hidden = self.forward(torch.empty(tokens, HIDDEN, device="cuda"))
        elif tokens == 8:
            hidden = self.pieces.replay(tokens, batch)
        else:
            graph, hidden = self.graphs[tokens]
            graph.replay()  # launch
        self.logits = tensor_model_parallel_all_gather(hidden, dim=0)  # logits
        return GenerationBatchResult(can_run_cuda_graph=has_graph)


class SmallScheduler(Scheduler):
    """Has no cache and no policy. All that it lacks does nothing."""

    gracefully_exit, is_generation = False, True
    uocr_runtime = forward_sleep_time = scheduler_stage_metrics = token_to_kv_pool_allocator = None
    attn_dp_enabled = enable_lora = enable_unified_memory = enable_unified_cache_external_linker = False

    def __init__(self, worker, socket, skips):
        self.model_worker, self.skips, self.waiting, self.batches = worker, skips, [], 0
        self.pause_state = MagicMock(paused=False, take_inputs=lambda requests, **_: requests)
        self.request_receiver = SchedulerRequestReceiver(
            **dict.fromkeys(["recv_skipper", "input_blocker", "mm_receiver", "request_retirer", "get_last_batch"]),
            recv_from_tokenizer=socket,
            model_config=SimpleNamespace(is_multimodal=False),
            max_recv_per_poll=1,
            rust_server_mode=False,
        )
        self.tick_elastic_scale = self.increment_scheduler_iterations = self.resolve_forward_inputs = MagicMock()

    def __getattr__(self, name):
        return vars(self).setdefault(name, MagicMock(name=name))

    def _poll_timeout_aborts(self):
        return []

    def process_input_requests(self, requests):
        self.waiting += requests

    def get_next_batch_to_run(self, **_):
        mode, tokens = self.waiting.pop(0) if self.waiting else (None, 0)
        self.gracefully_exit, self.batches = mode == "STOP", self.batches + bool(tokens)
        batch = None
        if tokens and not (self.skips and self.batches == 5):
            batch = MagicMock(forward_mode=ForwardMode[mode], batch_size=lambda: tokens, extend_num_tokens=tokens)
            batch.configure_mock(return_logprob=False, return_hidden_states=False)
        return SimpleNamespace(running_batch=None, batch_to_run=batch)

    def process_batch_result(self, batch, result):
        self.model_worker.logits.cpu()

    def on_idle(self):
        time.sleep(0.001)


def tokenizer(socket, pause):
    for request in REQUESTS:
        time.sleep(pause if request[0] == "PAUSE" else 0)
        socket.send_pyobj(request)


def serve(scenario, pause):
    has_attention = scenario in ("attention", "mixes_modes")
    rank = start(**{"attn_dp_size": 2} if has_attention else {})
    is_odd = rank >= int(os.environ["WORLD_SIZE"]) // 2

    def is_eager(batch):
        is_chosen = scenario == "skips_eager" or (scenario == "mixes_modes" and is_odd)
        return is_chosen and batch.forward_mode.is_decode()

    worker, context = Worker(rank, attention if has_attention else model, is_eager), zmq.Context()
    socket, sender = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    socket.bind("inproc://requests")
    sender.connect("inproc://requests")
    if rank == 0:
        threading.Thread(target=tokenizer, args=(sender, pause), daemon=True).start()
    SmallScheduler(worker, socket, skips=scenario.startswith("skips") and is_odd).event_loop_normal()
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario", choices=["healthy", "skips_eager", "skips_graph", "attention", "mixes_modes"])
    parser.add_argument("--pause", type=float, default=0, help="how long no request comes")
    options = parser.parse_args()
    serve(options.scenario, options.pause)

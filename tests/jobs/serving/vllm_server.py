"""vLLM's workers, with their own groups, communicators, message queue and loop, around a small model runner.

vllm_server.py SCENARIO
"""

import argparse
import os
import queue
import sys
import threading
import time
from types import SimpleNamespace

import surroundings
import torch
import torch.distributed as dist
import vllm_imports
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state, tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.distributed.device_communicators import custom_all_reduce, pynccl_wrapper
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor.multiproc_executor import WorkerProc
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.dp_utils import dispatch_cg_and_sync_dp
from vllm.v1.worker.gpu_worker import Worker

LAYERS, HIDDEN, DECODES = 3, 64, 6
CUSTOM_BYTES = 4096
"""Larger all-reduces go to pynccl."""


def start():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(rank)
    # What the stand-in cannot be asked.
    torch.cuda.can_device_access_peer = lambda *_: True
    type(current_platform).is_fully_connected = lambda *_: True
    custom_all_reduce.torch_symm_mem = None
    surroundings.accept_older_nccl(pynccl_wrapper.NCCLLibrary)
    with set_current_vllm_config(VllmConfig()):
        parallel_state.init_distributed_environment(size, rank, "env://", rank)
        parallel_state.initialize_model_parallel(size)
    group = parallel_state.get_tp_group()
    group.device_communicator.ca_comm.max_size = CUSTOM_BYTES
    vllm_imports.peers["group"] = group.device_group
    return group


def model(hidden):
    for _ in range(LAYERS):
        hidden = tensor_model_parallel_all_reduce(hidden)  # layer
    return hidden


class Runner:
    """Decodes two requests from a full graph, and all else eagerly."""

    is_pooling_model, decode_query_len = False, 1

    def __init__(self, scenario, group, forward):
        self.scenario, self.rank, self.forward, self.passes = scenario, group.rank, forward, 0
        self.graph, hidden = torch.cuda.CUDAGraph(), torch.empty(2, HIDDEN, device="cuda")
        with parallel_state.graph_capture(group.device) as context, torch.cuda.graph(self.graph, stream=context.stream):
            self.captured = forward(hidden)

    def dispatch(self, num_reqs, num_tokens, *_args, **_kwargs):
        is_captured = num_tokens == 2 and not (self.scenario == "mixes_modes" and self.rank == 1)
        return BatchExecutionDescriptor(CUDAGraphMode.FULL if is_captured else CUDAGraphMode.NONE, num_tokens, num_reqs)

    def execute_model(self, scheduler_output, intermediate_tensors):
        self.passes += 1
        self.hidden = None
        if not (self.scenario.startswith("skips") and (self.rank, self.passes) == (1, 5)):
            self._dummy_run(scheduler_output.total_num_scheduled_tokens)

    def _dummy_run(self, tokens, **_options):
        batch, _ = dispatch_cg_and_sync_dp(self, tokens, tokens, None, dp_size=1, dp_rank=0)
        if batch.cg_mode == CUDAGraphMode.FULL:
            self.graph.replay()  # launch
            self.hidden = self.captured
        else:
            self.hidden = self.forward(torch.empty(tokens, HIDDEN, device="cuda"))

    def sample_tokens(self, grammar_output):
        return None if self.hidden is None else tensor_model_parallel_all_gather(self.hidden, dim=0).cpu()  # logits


def experts(hidden):
    """What data-parallel ranks do around their experts, with the default all-to-all backend."""
    group = parallel_state.get_tp_group()
    return group.reduce_scatterv(group.all_gatherv(hidden, dim=0), dim=0)  # experts


def batch(prefills=(), decodes=0):
    """`prefills` has the tokens of each request that has no output yet."""
    output, cached = SchedulerOutput.make_empty(), [1] * decodes
    output.scheduled_new_reqs = [None] * len(prefills)
    output.scheduled_cached_reqs.num_output_tokens = cached
    output.num_scheduled_tokens = {str(request): tokens for request, tokens in enumerate([*prefills, *cached])}
    output.total_num_scheduled_tokens = sum(prefills) + decodes
    return output


def engine(messages, replies, scenario, pause):
    def call(method, *args):
        messages.enqueue((0, method, args, {}, 0))
        if isinstance(reply := replies.get(), Exception):
            os._exit(1)
        return reply

    messages.wait_until_ready()
    decodes = [batch(decodes=3 if scenario == "skips_eager" else 2)] * DECODES
    for output in [batch([40]), batch([20], decodes=1), *decodes]:
        call("execute_model", output)
        call("sample_tokens", None)
    time.sleep(pause)
    call("execute_dummy_batch")
    call("stop")


def serve(scenario, pause):
    group = start()
    worker = Worker.__new__(Worker)
    vars(worker).update(_pp_transport=None, profiler=None, iteration_timer=None, randomize_dummy_inputs=False)
    worker.model_runner = Runner(scenario, group, experts if scenario == "mixes_modes" else model)
    worker.next_kv_transfer_poll_time, worker.stop = lambda: None, sys.exit

    messages = MessageQueue(group.world_size, group.world_size, max_chunk_bytes=1 << 16) if group.rank == 0 else None
    handle = group.broadcast_object(messages and messages.export_handle())
    process, replies = WorkerProc.__new__(WorkerProc), queue.Queue()
    vars(process).update(worker=worker, rank=group.rank, handle_output=lambda output, _id: replies.put(output))
    process.rpc_broadcast_mq = MessageQueue.create_from_handle(handle, group.rank)
    if messages:
        threading.Thread(target=engine, args=(messages, replies, scenario, pause), daemon=True).start()
    process.rpc_broadcast_mq.wait_until_ready()
    try:
        process.worker_busy_loop()
    finally:
        torch.cuda.synchronize()
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


def engine_is_rank(pause):
    """With one GPU for each engine there is no worker. Rank 1 never answers the request that follows the pause."""
    group = start()
    core = EngineCoreProc.__new__(EngineCoreProc)
    vars(core).update(engines_running=False, batch_queue=None, process_input_queue_block=True, _deferred_inputs=[])
    vars(core).update(input_queue=queue.Queue(), aborts_queue=queue.Queue(), is_running=lambda: True)
    vars(core).update(_notify_idle_state_callbacks=lambda: None, _report_idle=lambda _: None, _reported_idle=False)
    core.scheduler = SimpleNamespace(has_requests=lambda: False)
    core.abort_requests = lambda _: group.rank == 1 or dist.barrier(group.cpu_group)  # request
    threading.Timer(pause, core.input_queue.put, [(EngineCoreRequestType.ABORT, [])]).start()
    core._process_input_queue()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario", choices=["healthy", "skips_eager", "skips_graph", "mixes_modes", "engine_is_rank"])
    parser.add_argument("--pause", type=float, default=0, help="how long no request comes")
    options = parser.parse_args()
    if options.scenario == "engine_is_rank":
        engine_is_rank(options.pause)
    else:
        serve(options.scenario, options.pause)

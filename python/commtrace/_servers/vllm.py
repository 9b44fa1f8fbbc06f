"""The adapters for vLLM. Its fused all-reduces are FlashInfer's, and its symmetric-memory ones are torch's."""

from typing import Any

from commtrace._custom import Like
from commtrace._servers.adapter import Adapter
from commtrace._servers.kernels import group_of, kernel, shared_memory, workspace
from commtrace._servers.pynccl import pynccl
from commtrace._servers.serving import Pass, busy, idle, watching

COMMUNICATORS = "vllm.distributed.device_communicators"
WORKER = "vllm.v1.worker.gpu_worker"
ENGINE = "vllm.v1.engine.core"
QUEUE = "vLLM's message queue"
STEPS = "vLLM's forward passes are not marked as steps"

_pass = Pass()


def _begin(scheduler_output: Any) -> bool | None:
    if not (tokens := scheduler_output.total_num_scheduled_tokens):
        return None
    # A request is in its prefill until it has an output.
    prefills = len(
        scheduler_output.scheduled_new_reqs
    ) + scheduler_output.scheduled_cached_reqs.num_output_tokens.count(0)
    phase = (
        "decode" if not prefills else "mixed" if prefills < len(scheduler_output.num_scheduled_tokens) else "prefill"
    )
    return _pass.begin(phase, int(tokens))


def _end_unless_it_samples(output: object) -> None:
    """No output means that `sample_tokens` follows, which gathers the logits."""
    if output is not None:
        _pass.end()


def _is_undecided() -> bool | None:
    """The first choice of a pass is the model's. A later one is a draft model's."""
    return (_pass.phase is not None and _pass.graph_mode is None) or None


def _decided(result: Any) -> None:
    _pass.graph_mode = result[0].cg_mode.name.lower()


def _launcher(function: str, like: Like) -> Adapter:
    """The methods around these may yet decline, and leave the op to NCCL."""
    return kernel("vllm._custom_ops", function, f"vllm::{function}", like, lambda fa, inp: (group_of(fa), inp))


ADAPTERS: list[Adapter] = [
    pynccl(f"{COMMUNICATORS}.pynccl_wrapper", "vLLM"),
    kernel(
        f"{COMMUNICATORS}.custom_all_reduce",
        "CustomAllreduce.all_reduce",
        "vllm::custom_all_reduce",
        "all_reduce",
        lambda self, inp: (self.group, inp),
    ),
    kernel(
        f"{COMMUNICATORS}.quick_all_reduce",
        "QuickAllReduce.quick_all_reduce",
        "vllm::quick_all_reduce",
        "all_reduce",
        lambda self, inp: (self.group, inp),
    ),
    workspace(
        f"{COMMUNICATORS}.custom_all_reduce",
        "CustomAllreduce.__init__",
        lambda group: group,
        lambda self, _result: self._ptr,
    ),
    _launcher("custom_all_gather", "all_gather"),
    _launcher("mnnvl_lamport_all_gather", "all_gather"),
    _launcher("custom_reduce_scatter", "reduce_scatter"),
    _launcher("mnnvl_lamport_reduce_scatter", "reduce_scatter"),
    _launcher("mnnvl_multimem_reduce_scatter", "reduce_scatter"),
    shared_memory("torch.distributed._symmetric_memory", "rendezvous"),
    watching(WORKER, "Worker.execute_model", STEPS, _begin, _end_unless_it_samples),
    watching(WORKER, "Worker.sample_tokens", f"{STEPS} until the next begins", lambda: True, lambda _: _pass.end()),
    watching(
        WORKER,
        "Worker.execute_dummy_batch",
        "vLLM's dummy passes are not marked as steps",
        lambda: _pass.begin("idle", None),
        lambda _: _pass.end(),
    ),
    watching(
        "vllm.v1.worker.gpu.dp_utils",
        "dispatch_cg_and_sync_dp",
        "vLLM's steps have no graph mode",
        _is_undecided,
        _decided,
    ),
    # Any other read waits for a peer in the middle of some work, and that can hang.
    idle(f"{COMMUNICATORS}.shm_broadcast", "MessageQueue.dequeue", QUEUE, lambda indefinite: indefinite),
    idle(f"{COMMUNICATORS}.shm_broadcast", "MessageQueue.spin_until_readable", QUEUE),
    # With one GPU for each engine, the engine's process is the rank.
    idle(ENGINE, "EngineCoreProc._process_input_queue", "vLLM's input queue", lambda self: not self.has_work()),
    busy(ENGINE, "EngineCoreProc._handle_client_request"),
]

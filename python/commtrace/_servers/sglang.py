"""The adapters for SGLang. Its fused all-reduces are mostly FlashInfer's, and its `torch_symm_mem` ones are torch's."""

from typing import Any

from commtrace._custom import Like
from commtrace._servers.adapter import Adapter
from commtrace._servers.kernels import group_of, kernel, shared_memory, unrecorded, workspace
from commtrace._servers.pynccl import pynccl
from commtrace._servers.serving import Pass, idle, polling, watching

COMMUNICATORS = "sglang.srt.distributed.device_communicators"
KERNELS = "sglang.kernels.ops.communication"
SCHEDULER = "sglang.srt.managers.scheduler"
RECEIVER = f"{SCHEDULER}_components.request_receiver"
SLEEPER = f"{SCHEDULER}_components.idle_sleeper"
QUEUE = "SGLang's request queue"

PHASES = {"DECODE": "decode", "TARGET_VERIFY": "decode", "MIXED": "mixed", "IDLE": "idle", "PREBUILT": None}
"""By the name of a `ForwardMode`. A prebuilt batch has been computed elsewhere, and the others are prefills."""

_pass = Pass()


def _begin(batch: Any) -> bool | None:
    if (phase := PHASES.get(batch.forward_mode.name, "prefill")) is None:
        return None
    tokens = None if phase == "idle" else batch.batch_size() if phase == "decode" else batch.extend_num_tokens
    return _pass.begin(phase, None if tokens is None else int(tokens))


def _end(result: Any) -> None:
    _pass.graph_mode = (_pass.graph_mode or "full") if result.can_run_cuda_graph else "none"
    _pass.end()


def _piecewise(module: str, backend: str) -> Adapter:
    def replayed() -> None:
        _pass.graph_mode = "piecewise"

    module = f"sglang.srt.model_executor.runner_backend.{module}"
    return watching(module, f"{backend}.replay", f"the steps that {backend} runs are taken for full graphs", replayed)


def _method(module: str, path: str, name: str, like: Like) -> Adapter:
    return kernel(f"{COMMUNICATORS}.{module}", path, f"sglang::{name}", like, lambda self, inp: (self.group, inp))


def _launcher(module: str, function: str, like: Like) -> Adapter:
    return kernel(
        f"{KERNELS}.{module}", function, f"sglang::{function}", like, lambda comm, input: (group_of(comm), input)
    )


ADAPTERS: list[Adapter] = [
    pynccl(f"{COMMUNICATORS}.pynccl_wrapper", "SGLang"),
    _method("custom_all_reduce", "CustomAllreduce._all_reduce_impl", "custom_all_reduce", "all_reduce"),
    _method("quick_all_reduce", "QuickAllReduce.quick_all_reduce", "quick_all_reduce", "all_reduce"),
    _method("custom_all_reduce_v2", "CustomAllReduceV2.all_gather_unreg", "custom_all_gather", "all_gather"),
    kernel(
        f"{COMMUNICATORS}.custom_all_reduce_v2",
        "CustomAllReduceV2.custom_all_reduce",
        "sglang::custom_all_reduce",
        "all_reduce",
        lambda self, input: (self.group, input),
    ),
    kernel(
        f"{COMMUNICATORS}.triton_symm_mem_ag",
        "all_gather_inner",
        "sglang::multimem_all_gather",
        "all_gather",
        lambda state, hidden_states: (state.group, hidden_states),
    ),
    workspace(
        f"{COMMUNICATORS}.symm_workspace",
        "WorkspaceLease.get_communicator",
        lambda self: self.group,
        lambda _self, communicator: communicator,
    ),
    _launcher("all_reduce", "custom_all_reduce", "all_reduce"),
    _launcher("all_reduce", "custom_all_reduce_rmsnorm", "all_reduce"),
    *(
        _launcher("nvlink_comm", f"{like}_{way}", like)
        for like in ("all_reduce", "all_gather")
        for way in ("push", "pull")
    ),
    *unrecorded(f"{KERNELS}.all_reduce", "fused_parallel_qknorm"),
    *unrecorded(f"{COMMUNICATORS}.multicast_all_gather", "MulticastAllGather.run"),
    shared_memory(f"{COMMUNICATORS}.symm_workspace", "request_symm_workspace"),
    shared_memory(f"{COMMUNICATORS}.symm_workspace", "request_group_workspace"),
    watching(SCHEDULER, "Scheduler.run_batch", "SGLang's forward passes are not marked as steps", _begin, _end),
    _piecewise("breakable_cuda_graph_backend", "BreakableCudaGraphBackend"),
    _piecewise("tc_piecewise_cuda_graph_backend", "TcPiecewiseCudaGraphBackend"),
    idle(RECEIVER, "SchedulerRequestReceiver.recv_requests", QUEUE),
    polling(RECEIVER, "SchedulerRequestReceiver._broadcast_reqs_across_ranks"),
    idle(SLEEPER, "IdleSleeper.maybe_sleep", QUEUE),
    idle(SLEEPER, "RustServerIdleSleeper.maybe_sleep", QUEUE),
]

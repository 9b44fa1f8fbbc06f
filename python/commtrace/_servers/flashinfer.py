"""The adapters for FlashInfer's communication kernels."""

from typing import Any

import torch.distributed as dist

from commtrace._custom import Like
from commtrace._servers.adapter import Adapter
from commtrace._servers.experts import Exchange, exchange
from commtrace._servers.kernels import group_of, kernel, shared_memory, unrecorded, workspace

COMM = "flashinfer.comm"
EXPERTS = "flashinfer.moe_ep"


def _group(size: int, group: Any = None, comm_backend: Any = None) -> Any:
    """Ranks that are given no group meet through MPI or in torch's default one."""
    group = group or getattr(comm_backend, "_group", None)
    return group or (dist.group.WORLD if dist.is_initialized() and dist.get_world_size() == size else None)


def _bootstrapped(bootstrap: Any) -> Any:
    return _group(bootstrap.world_size, bootstrap.process_group)


def _fusion(
    input: Any, workspace: Any, residual_in: Any, norm_out: Any, expanded_idx_to_permuted_idx: Any = None
) -> Any:
    """Where the experts' outputs are summed first, the input has another size on each rank."""
    is_finalized = expanded_idx_to_permuted_idx is not None and norm_out is not None
    return group_of(workspace), residual_in if residual_in is not None else norm_out if is_finalized else input


def _pcie(module: str, owner: str, like: Like) -> Adapter:
    path = f"PcieIpc{owner}Workspace.{like}"
    return kernel(f"{COMM}.{module}", path, f"flashinfer::pcie_ipc_{like}", like, lambda self, inp: (self.group, inp))


def _mnnvl(function: str) -> Adapter:
    name = f"flashinfer::{function}"
    return kernel(
        f"{COMM}.trtllm_mnnvl_ar", function, name, "all_reduce", lambda input, workspace: (group_of(workspace), input)
    )


def _nvlink(package: str, owner: str) -> list[Adapter]:
    def dispatch(self: Any, hidden_states: Any, topk_ids: Any) -> Exchange:
        return Exchange(_bootstrapped(self.bootstrap), hidden_states, topk_ids, per_rank=True)

    def combine(self: Any, expert_output: Any) -> Exchange:
        return Exchange(_bootstrapped(self.bootstrap), expert_output)

    module = f"{EXPERTS}.backends.split.comm.{package}.communication"
    return [
        exchange(module, f"{owner}.{read.__name__}", f"flashinfer::{read.__name__}", read)
        for read in (dispatch, combine)
    ]


def _rdma(self: Any, x: Any, topk_idx: Any, return_recv_hook: bool) -> Exchange:
    return Exchange(self.group, x, topk_idx, has_hook=return_recv_hook)


ADAPTERS: list[Adapter] = [
    kernel(f"{COMM}.allreduce", "allreduce_fusion", "flashinfer::allreduce_fusion", "all_reduce", _fusion),
    workspace(
        f"{COMM}.allreduce",
        "create_allreduce_fusion_workspace",
        lambda world_size, comm_backend, group=None: _group(world_size, group, comm_backend),
        lambda _first, made: made,
    ),
    workspace(
        f"{COMM}.allreduce",
        "TRTLLMAllReduceFusionWorkspace.__init__",
        lambda tp_size, comm_backend, group=None: _group(tp_size, group, comm_backend),
        lambda self, _result: self,
    ),
    workspace(
        f"{COMM}.trtllm_mnnvl_ar",
        "MNNVLAllReduceFusionWorkspace.__init__",
        lambda mapping, comm_backend: _group(mapping.tp_size, None, comm_backend),
        lambda self, _result: self,
    ),
    workspace(
        f"{COMM}.mnnvl_cutedsl_ar",
        "MNNVLCuteDSLAllReduceFusionWorkspace.__init__",
        lambda tp_size, group: _group(tp_size, group),
        lambda self, _result: self,
    ),
    _mnnvl("trtllm_mnnvl_allreduce"),
    _mnnvl("trtllm_mnnvl_fused_allreduce_add_rmsnorm"),
    kernel(
        f"{COMM}.trtllm_ar",
        "trtllm_allreduce_fusion",
        "flashinfer::trtllm_allreduce_fusion",
        "all_reduce",
        lambda allreduce_in, workspace_ptrs: (group_of(workspace_ptrs), allreduce_in),
    ),
    workspace(
        f"{COMM}.trtllm_ar",
        "trtllm_create_ipc_workspace_for_all_reduce_fusion",
        lambda tp_size, group, comm_backend=None: _group(tp_size, group, comm_backend),
        lambda _first, made: made[1],
    ),
    _pcie("pcie_ipc_ar", "AllReduce", "all_reduce"),
    _pcie("pcie_ipc_collectives.all_gather", "AllGather", "all_gather"),
    _pcie("pcie_ipc_collectives.reduce_scatter", "ReduceScatter", "reduce_scatter"),
    *_nvlink("nvlink_one_sided", "NVLinkOneSidedAlltoAll"),
    *_nvlink("nvlink_two_sided", "NVLinkTwoSidedAlltoAll"),
    *_nvlink("cake", "CakeAlltoAll"),
    *(
        exchange(f"{COMM}.rdma_moe_alltoall", f"RdmaMoeAlltoAll.{method}", f"flashinfer::{method}", _rdma)
        for method in ("dispatch", "combine")
    ),
    # One kernel dispatches, computes and combines, so no ordinary kind is like it.
    kernel(
        f"{EXPERTS}.modes.mega_layer",
        "MoEEpMegaLayer.forward",
        "flashinfer::mega_moe",
        None,
        lambda self, t: (_bootstrapped(self._bootstrap), t.hidden_states),
    ),
    shared_memory(f"{COMM}.mnnvl", "McastGPUBuffer.__init__"),
    shared_memory(f"{COMM}.mnnvl", "SymmDeviceMemory.__init__"),
    *unrecorded(f"{COMM}.all_gather_matmul.all_gather_matmul", "all_gather_matmul"),
    *unrecorded(f"{COMM}.allreduce_mhc", "allreduce_mhc_post_prenorm"),
    *unrecorded(f"{COMM}.cake_fp4_allreduce", "CakeFp4AllReduceWorkspace.__init__"),
    *unrecorded(f"{COMM}.cake_fused_norm_combine", "cake_fused_norm_combine"),
    *unrecorded(f"{COMM}.cake_gemm_allreduce", "cake_gemm_allreduce"),
    *unrecorded(f"{COMM}.dcp_alltoall", "decode_cp_a2a_alltoall"),
    *unrecorded(f"{COMM}.dcp_lse_reduce", "decode_cp_a2a_lse_reduce"),
    *unrecorded(f"{COMM}.fp8_rowwise_gemm_allreduce.fp8_rowwise_gemm_allreduce", "fp8_rowwise_gemm_allreduce"),
    *unrecorded(f"{COMM}.mixed_comm", "run_mixed_comm"),
    *unrecorded(
        f"{COMM}.mnnvl_cutedsl_ag", "all_gather_gated_residual_next_rmsnorm", "all_gather_rmsnorm_fp4_quantize"
    ),
    *unrecorded(f"{COMM}.mnnvl_cutedsl_moe_finalize", "moe_finalize_rmsnorm_allreduce"),
    *unrecorded(f"{COMM}.nvshmem_allreduce", "NVSHMEMAllReduce.all_reduce"),
    *unrecorded(f"{COMM}.quantized_allreduce", "quantized_all_reduce"),
    *unrecorded(f"{COMM}.tp_moe_finalize_rmsnorm", "tp_moe_finalize_rmsnorm"),
    *unrecorded(f"{COMM}.trtllm_ar", "trtllm_moe_allreduce_fusion", "trtllm_moe_finalize_allreduce_fusion"),
    *unrecorded(f"{COMM}.trtllm_mnnvl_ar", "trtllm_mnnvl_fused_allreduce_add_rmsnorm_quant"),
    *unrecorded(f"{COMM}.ulysses", "UlyssesCommunicator.__init__", "ulysses_a2a"),
    *unrecorded(f"{COMM}.vllm_ar", "all_reduce"),
    *unrecorded(f"{EXPERTS}.backends.split.comm.nccl_ep.handle", "NcclEpHandle.dispatch"),
    *unrecorded(f"{EXPERTS}.backends.split.comm.nixl_ep.handle", "NixlEpHandle.dispatch"),
    *unrecorded(f"{EXPERTS}.modes.mega_layer", "MoEEpMegaLayer.compute_staged", "MoEEpMegaLayer.forward_unfinalized"),
]

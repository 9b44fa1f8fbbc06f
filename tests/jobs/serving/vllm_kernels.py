"""Calls each of vLLM's own collectives once, through its Python, and one from compiled code."""

import importlib
import os
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import vllm_server
from surroundings import bare
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import flashinfer_all_reduce
from vllm.distributed.device_communicators.quick_all_reduce import QuickAllReduce
from vllm.distributed.device_communicators.symm_mem import SymmMemCommunicator

# The compiler's passes name many of vLLM's compiled ops. This one defines the op that FlashInfer's fusion runs in.
torch.ops._C = MagicMock()
importlib.import_module("vllm.compilation.passes.fusion.allreduce_rms_fusion")
flashinfer_comm = flashinfer_all_reduce.flashinfer_comm
HIDDEN = 1024


def double_flashinfer(group):
    def create(tp_rank, tp_size, max_token_num, hidden_dim, use_fp32_lamport=False, **_options):
        sizes = {"tp_size": tp_size, "max_token_num": max_token_num, "hidden_dim": hidden_dim}
        return [], torch.empty(1, device="cuda"), [], sizes | {"use_fp32_lamport": use_fp32_lamport}

    def launch(allreduce_in, **_arguments):
        dist.all_reduce(allreduce_in, group=group.device_group)

    os.environ["VLLM_FLASHINFER_ALLREDUCE_BACKEND"] = "trtllm"
    flashinfer_comm.allreduce.trtllm_create_ipc_workspace_for_all_reduce_fusion = create
    flashinfer_comm.allreduce.is_confidential_compute = lambda: False
    flashinfer_comm.trtllm_ar.get_trtllm_comm_module = lambda: SimpleNamespace(trtllm_allreduce_fusion=launch)


def main():
    group = vllm_server.start()
    communicator, hidden = group.device_communicator, torch.empty(2, 64, device="cuda")
    communicator.custom_all_gather(hidden)
    communicator.custom_reduce_scatter(hidden)
    assert communicator.custom_all_gather(torch.empty(3, device="cuda")) is None

    quick = bare(QuickAllReduce, group=group.cpu_group, disabled=True, _ptr=0, use_fp16_kernels=False)
    vars(quick).update(_use_flydsl_pcie=False, _use_flydsl_int4=lambda _: False, _get_qr_quant_level=lambda _: 0)
    quick.close = lambda: None
    quick.quick_all_reduce(hidden)

    kernels = torch.library.Library("symm_mem", "IMPL")
    kernels.impl("two_shot_all_reduce_", lambda input, reduce_op, group_name: input, "CUDA", allow_override=True)
    symmetric = bare(SymmMemCommunicator, group=group.cpu_group, force_multimem=False, buffer=hidden.new_empty(999))
    symmetric.should_use_symm_mem = lambda _: True
    symmetric.all_reduce(hidden)

    double_flashinfer(group)
    wide = torch.empty(4, HIDDEN, device="cuda")
    bare(
        flashinfer_all_reduce.FlashInferAllReduce,
        group=group.cpu_group,
        world_size=2,
        rank=group.rank,
        max_num_tokens=64,
    ).all_reduce(wide)

    def layer(hidden):
        hidden = vllm_server.tensor_model_parallel_all_reduce(hidden)
        fused = (wide, wide.clone(), wide[0], 1e-6, 2, False, False, 64, 1)
        torch.ops.vllm.flashinfer_trtllm_fused_allreduce_norm(*fused)
        return hidden

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        compiled(hidden)
    torch.cuda.synchronize()
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


if __name__ == "__main__":
    main()

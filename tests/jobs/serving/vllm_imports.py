"""Imports vLLM for a CUDA platform, with doubles for the ops of its compiled library that the jobs reach."""

import surroundings
import torch
import torch.distributed as dist

surroundings.UNUSED.append("xgrammar")
surroundings.configure(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0", VLLM_LOGGING_LEVEL="WARNING")
torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda _: False

peers = {}
"""Under `group`, the NCCL group on which the doubles of kernels move their data, so that they wait for each other."""


def all_reduce(fa, inp, out, reg_buffer, reg_buffer_sz_bytes):
    dist.all_reduce(out.copy_(inp), group=peers["group"])


def custom_all_gather(fa, inp, out, reg_buffer, reg_buffer_sz_bytes):
    dist.all_gather_into_tensor(out, inp, group=peers["group"])


def custom_reduce_scatter(fa, inp, out, reg_buffer, reg_buffer_sz_bytes):
    dist.reduce_scatter_tensor(out, inp, group=peers["group"])


def qr_all_reduce(fa, inp, out, quant_level, cast_bf2half):
    all_reduce(fa, inp, out, 0, 0)


vars(torch.ops._C_custom_ar).update(
    {double.__name__: double for double in (all_reduce, custom_all_gather, custom_reduce_scatter, qr_all_reduce)},
    meta_size=lambda: 64,
    init_custom_ar=lambda ipc_tensors, rank_data, rank, fully_connected: rank_data.data_ptr(),
    allocate_shared_buffer_and_handle=lambda size: (1, b"handle"),
    open_mem_handle=lambda mem_handle: 2,
    get_graph_buffer_ipc_meta=lambda fa: ([], []),
    **dict.fromkeys(["register_buffer", "register_graph_buffers", "free_shared_buffer", "dispose"], lambda *_: None),
)

import vllm.platforms.cuda  # noqa: E402

vllm.platforms._current_platform = vllm.platforms.cuda.CudaPlatform()

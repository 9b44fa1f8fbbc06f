"""Calls each of SGLang's own collectives once, through its Python. Their compiled modules do nothing."""

from unittest.mock import MagicMock

import sglang_server
import torch
from sglang.kernels.ops.communication import all_reduce, nvlink_comm
from sglang.srt.distributed import parallel_state
from sglang.srt.distributed.device_communicators import custom_all_reduce_ops, triton_symm_mem_ag
from sglang.srt.distributed.device_communicators.custom_all_reduce import CustomAllreduce
from sglang.srt.distributed.device_communicators.custom_all_reduce_v2 import CustomAllReduceV2
from sglang.srt.distributed.device_communicators.quick_all_reduce import QuickAllReduce
from sglang.srt.distributed.device_communicators.symm_workspace import WorkspaceLease
from surroundings import bare


def main():
    rank = sglang_server.start()
    group, hidden = parallel_state.get_tp_group().cpu_group, torch.empty(2, 64, dtype=torch.bfloat16, device="cuda")
    compiled = MagicMock(**{"all_reduce.return_value": hidden})
    all_reduce.get_all_reduce_module = all_reduce.get_all_reduce_rmsnorm_module = lambda *_: compiled
    nvlink_comm._jit_push_module, triton_symm_mem_ag._all_gather_kernel_inner = lambda *_: compiled, compiled
    custom_all_reduce_ops.qr_all_reduce = compiled  # only ROCm has it
    common = {"group": group, "disabled": False, "close": lambda: None, "_ptr": 0}

    first = bare(CustomAllreduce, **common, buffer_ptrs=[0, 0], rank=rank, max_size=1 << 20, _IS_CAPTURING=False)
    first.should_custom_ar = lambda _: True
    first.custom_all_reduce(hidden)
    with first.capture():
        first.register_graph_buffers = lambda: None
        first.custom_all_reduce(hidden)  # a warm-up, which only allocates

    lease = WorkspaceLease.new(MagicMock(group=group), None)
    lease._cached_communicators[None, None] = MagicMock()
    communicator, algorithm = lease.get_communicator(), all_reduce.AllReduceAlgo.TWO_SHOT_PUSH
    second = bare(CustomAllReduceV2, **common, obj=communicator, _inbox=None, forced_algo=algorithm)
    second._can_use_graph = lambda: False
    second.custom_all_reduce(hidden)

    bare(QuickAllReduce, **common, qr_quant_level=MagicMock(), use_fp16_kernels=False).quick_all_reduce(hidden)
    all_reduce.custom_all_reduce_rmsnorm(communicator, hidden, hidden, hidden[0], 1e-6)
    gathered = hidden.new_empty(2, 128)
    nvlink_comm.all_gather_push(communicator, hidden, gathered)
    state = triton_symm_mem_ag.MultimemAllGatherState(group, rank, 2, hidden.device, 2, 128, gathered, MagicMock())
    triton_symm_mem_ag.all_gather_inner(state, hidden, 128)
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


if __name__ == "__main__":
    main()

"""Two ranks that call NCCL through ctypes, one op at a time, for a profiler plugin to watch.

python profiled.py [gloo|nccl]

With a backend, torch has a process group too.
"""

import ctypes
import multiprocessing
import os
import sys
import tempfile
import time

from pynccl import SUM, TYPES, Nccl

FLOAT, LAUNCHES = TYPES["float32"], 2
PAUSE_S = float(os.environ.get("PAUSE_S", 0))
"""NCCL's Inspector writes only the latest op at each of its polls."""


def run(rank, pipe, folder):
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    os.environ.update(RANK=str(rank), NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    if backend := "".join(sys.argv[1:]):
        import torch
        import torch.distributed as dist

        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=2)
    driver, nccl = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL), Nccl()
    context, stream, buffer, graph, executable = (ctypes.c_void_p() for _ in range(5))

    def cuda(function, *arguments):
        assert (error := getattr(driver, function)(*arguments)) == 0, f"{function} gave {error}"

    def settle():
        cuda("cuCtxSynchronize")
        time.sleep(PAUSE_S)

    def exchange(count):
        with nccl.group():
            nccl("ncclSend", source, count, FLOAT, 1 - rank, comm, stream)
            nccl("ncclRecv", target, count, FLOAT, 1 - rank, comm, stream)

    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    cuda("cuCtxSetCurrent", context)
    cuda("cuStreamCreate", ctypes.byref(stream), 1)
    cuda("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(1 << 16))
    source, target = buffer.value, buffer.value + (1 << 15)
    if rank == 0:
        pipe.send(unique_id := nccl.unique_id())
    comm = nccl.join(unique_id if rank == 0 else pipe.recv(), 2, rank)

    nccl("ncclAllReduce", source, target, 1024, FLOAT, SUM, comm, stream)
    settle()
    nccl("ncclBroadcast", source, target, 64, FLOAT, 1, comm, stream)
    settle()
    exchange(32)
    settle()
    cuda("cuStreamBeginCapture_v2", stream, 2)
    nccl("ncclAllGather", source, target, 100, FLOAT, comm, stream)
    exchange(16)
    cuda("cuStreamEndCapture", stream, ctypes.byref(graph))
    cuda("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_uint64(0))
    for _ in range(LAUNCHES):
        cuda("cuGraphLaunch", executable, stream)
        settle()
    cuda("cuGraphExecDestroy", executable)
    cuda("cuGraphDestroy", graph)
    if backend:
        dist.all_reduce(torch.ones(512, device="cuda" if backend == "nccl" else "cpu"))
        settle()
        dist.destroy_process_group()
    nccl("ncclCommDestroy", comm)


if __name__ == "__main__":
    forking = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [forking.Process(target=run, args=(*it, folder)) for it in enumerate(forking.Pipe())]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))

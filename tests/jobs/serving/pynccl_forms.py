"""Every kind of call that a server's PyNcclCommunicator makes, eagerly and then from a CUDA graph, on two ranks.

pynccl_forms.py vllm|sglang [--stateless PORT]
"""

import argparse
import importlib
import os

import surroundings
import torch
import torch.distributed as dist

MODULES = {"vllm": "vllm.distributed", "sglang": "sglang.srt.distributed"}
LAUNCHES = 3


def tensor(*values):
    return torch.tensor(values, dtype=torch.float32).cuda()


class Calls:
    """The buffers are made ahead, since a capture cannot copy from the host."""

    def __init__(self, comm, is_vllm):
        self.comm, self.is_vllm, own = comm, is_vllm, comm.rank + 1
        self.own, self.pair, self.uneven = tensor(own, own), tensor(own, 10 * own), tensor(*[own] * own)
        self.largest, self.share, self.news, self.received = tensor(0, 0), tensor(0), tensor(own), tensor(0, 0)
        self.gathered, self.gathered_unevenly = tensor(0, 0, 0, 0), tensor(0, 0, 0)

    def make(self):
        comm, peer = self.comm, 1 - self.comm.rank
        (comm.all_reduce if self.is_vllm else comm.outplace_all_reduce)(self.own, self.largest, dist.ReduceOp.MAX)
        comm.all_gather(self.gathered, self.own)
        comm.reduce_scatter(self.share, self.pair)
        comm.broadcast(self.news, src=1)
        (comm.all_gatherv if self.is_vllm else comm.all_gather)(self.gathered_unevenly, self.uneven, sizes=[1, 2])
        comm.group_start()
        comm.send(self.own, peer)  # sends
        comm.recv(self.received, peer)
        comm.group_end()

    def check(self):
        results = (self.largest, self.gathered, self.share, self.news, self.gathered_unevenly, self.received)
        expected = [[2, 2], [1, 1, 2, 2], [[3], [30]][self.comm.rank], [2], [1, 2, 2], [2 - self.comm.rank] * 2]
        assert [result.tolist() for result in results] == expected
        for result in (self.largest, self.gathered, self.share, self.gathered_unevenly, self.received):
            result.copy_(torch.zeros(result.shape))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("server", choices=MODULES)
    parser.add_argument("--stateless", type=int, help="the port of a group that torch does not know, in reverse order")
    options = parser.parse_args()
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    if gpus < 2:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("gloo")
    if options.server == "vllm":
        importlib.import_module("vllm_imports")
    pynccl = importlib.import_module(f"{MODULES[options.server]}.device_communicators.pynccl")
    surroundings.accept_older_nccl(pynccl.NCCLLibrary)
    group = dist.group.WORLD
    if options.stateless:
        group = pynccl.StatelessProcessGroup.create("127.0.0.1", options.stateless, 1 - rank, 2)
    comm = pynccl.PyNcclCommunicator(group, rank % gpus)
    assert comm.available
    comm.disabled = False
    calls, graph = Calls(comm, options.server == "vllm"), torch.cuda.CUDAGraph()
    calls.make()
    calls.check()
    with torch.cuda.graph(graph):
        calls.make()
    for _ in range(LAUNCHES):
        graph.replay()
        calls.check()
    # NCCL waits for a communicator's graphs to go.
    graph.reset()
    comm.nccl.ncclCommDestroy(comm.comm)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

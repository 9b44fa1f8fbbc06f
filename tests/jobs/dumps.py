"""A healthy job that leaves torch's own files behind: Flight Recorder dumps, Execution Traces and profiler traces.

    TORCH_FR_BUFFER_SIZE=2000 torchrun --nproc-per-node 4 dumps.py FOLDER [--backend nccl] [--stall RANK]

It makes one step to warm up, and two under the profiler. With --stall it then makes one more, to which that rank never
comes, and dumps the Flight Recorder again into FOLDER/stalled.
"""

import argparse
import os
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile

from common import drain, start

PROFILED_STEPS = 2


class Step:
    def __init__(self, rank: int, world: int, device: torch.device) -> None:
        self.rank, self.world, self.device = rank, world, device
        self.stages, _ = dist.new_subgroups_by_enumeration([list(range(first, world, 2)) for first in (0, 1)])
        self.pair, _ = dist.new_subgroups(2)

    def ones(self, count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(count, dtype=dtype, device=self.device)

    def __call__(self) -> None:
        self.collectives()
        self.subgroups()
        self.pipeline()
        self.coalesced()
        dist.barrier()
        drain(self.device)

    def collectives(self) -> None:
        rank, world, ones = self.rank, self.world, self.ones
        first = dist.all_reduce(ones(100), async_op=True)
        second = dist.all_reduce(ones(101, torch.int64), op=dist.ReduceOp.MAX, async_op=True)
        second.wait()
        first.wait()
        dist.broadcast(ones(102, torch.float16), src=1)
        dist.reduce(ones(103), dst=2)
        dist.all_gather_into_tensor(ones(104 * world), ones(104))
        dist.all_gather([ones(105) for _ in range(world)], ones(105))
        dist.reduce_scatter_tensor(ones(106), ones(106 * world))
        dist.all_to_all_single(ones(107 * world), ones(107 * world))
        sent, received = [rank + 2 * to + 1 for to in range(world)], [by + 2 * rank + 1 for by in range(world)]
        dist.all_to_all_single(ones(sum(received)), ones(sum(sent)), received, sent)
        dist.gather(ones(108), [ones(108) for _ in range(world)] if rank == 3 else None, dst=3)
        dist.scatter(ones(109), [ones(109) for _ in range(world)] if rank == 1 else None, src=1)
        if self.device.type != "cpu":
            dist.reduce_scatter(ones(110), [ones(110) for _ in range(world)])
            dist.all_to_all([ones(count) for count in received], [ones(count) for count in sent])
            dist.all_gather([ones(111 + by) for by in range(world)], ones(111 + rank))

    def subgroups(self) -> None:
        dist.all_reduce(self.ones(200), group=self.stages)
        dist.broadcast(self.ones(201), src=self.rank | 1, group=self.pair)
        peer = self.rank ^ 2
        (dist.send if self.rank < peer else dist.recv)(self.ones(202), peer, group=self.stages)

    def pipeline(self) -> None:
        """Forward one message at a time, and then both ways at once in batches."""
        before, after = self.rank - 1, self.rank + 1
        if before >= 0:
            dist.recv(self.ones(300 + before), before)
        if after < self.world:
            dist.isend(self.ones(300 + self.rank), after).wait()
        batch = []
        for peer in (peer for peer in (before, after) if 0 <= peer < self.world):
            batch.append(dist.P2POp(dist.isend, self.ones(310 + self.rank), peer))
            batch.append(dist.P2POp(dist.irecv, self.ones(310 + peer), peer))
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        alone = dist.P2POp(dist.irecv if self.rank & 1 else dist.isend, self.ones(320), self.rank ^ 1, self.pair)
        for work in dist.batch_isend_irecv([alone]):
            work.wait()

    def coalesced(self) -> None:
        ones, world = self.ones, self.world
        with dist._coalescing_manager():
            dist.all_reduce(ones(400))
            dist.all_reduce(ones(401))
        with dist._coalescing_manager(async_ops=True) as block:
            dist.all_gather_into_tensor(ones(402 * world), ones(402))
            dist.all_gather_into_tensor(ones(403 * world), ones(403))
        block.wait()
        if self.device.type != "cpu":
            with dist._coalescing_manager():
                dist.reduce_scatter_tensor(ones(404), ones(404 * world))
                dist.reduce_scatter_tensor(ones(405), ones(405 * world))
            tensors = [ones(406), ones(407)]
            with dist._coalescing_manager(device=self.device, async_ops=True) as block:
                for tensor in tensors:
                    dist.broadcast(tensor, src=0, async_op=True)
            block.wait()


def dump_flight_recorder(folder: Path, rank: int, backend: str) -> None:
    c10d = torch._C._distributed_c10d
    name = "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"
    for form, suffix, dump in (("pickle", "", name), ("json", ".json", f"{name}_json")):
        (folder / form).mkdir(parents=True, exist_ok=True)
        (folder / form / f"trace_{rank}{suffix}").write_bytes(getattr(c10d, dump)())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    parser.add_argument("--eager", action="store_true", help="pass device_id to init_process_group")
    parser.add_argument("--stall", type=int, metavar="RANK")
    args = parser.parse_args()

    rank, world, device = start(args.backend, args.eager)
    step = Step(rank, world, device)
    step()
    for name in ("execution", "profiler"):
        (args.folder / name).mkdir(parents=True, exist_ok=True)
    observer = ExecutionTraceObserver().register_callback(str(args.folder / "execution" / f"rank{rank}.json"))
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
    with profile(activities=activities, record_shapes=True, execution_trace_observer=observer) as profiler:
        for _ in range(PROFILED_STEPS):
            step()
    observer.unregister_callback()
    profiler.export_chrome_trace(str(args.folder / "profiler" / f"rank{rank}.json"))
    time.sleep(0.3)  # NCCL's watchdog retires ops every 0.1 s
    dump_flight_recorder(args.folder, rank, args.backend)
    if args.stall is None:
        dist.destroy_process_group()
        return

    def go_on() -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        step.pipeline()
        step.collectives()

    if rank != args.stall:
        threading.Thread(target=go_on, daemon=True).start()
    time.sleep(3)
    dump_flight_recorder(args.folder / "stalled", rank, args.backend)
    while len(list((args.folder / "stalled" / "json").iterdir())) < world:
        time.sleep(0.1)
    time.sleep(0.3)
    os._exit(0)


if __name__ == "__main__":
    main()

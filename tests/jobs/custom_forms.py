"""Declares custom ops in every way, sensible or not. Unlike most jobs here, it imports the product as a library would.

Each rank's ops are told apart by their names.
"""

import contextlib
import threading

import torch
import torch.distributed as dist

import commtrace
from common import start
from commtrace import custom_op


class Handle:
    tokens = 7

    def wait(self, answer=None):
        return answer


def sizes(rank, world):
    data = torch.ones(6, dtype=torch.bfloat16)
    with custom_op("shares", send_bytes=[8 * (rank + peer) for peer in range(world)], dtype=torch.int32):
        pass
    with custom_op("shares_in_tensors", send_bytes=torch.full((world,), 3), recv_bytes=torch.full((world,), 3)):
        pass
    with custom_op("in_place", like="all_reduce", input=data, output=data, reduce_op="max"):
        pass
    with custom_op("part_of_buffer", like="all_gather", input=data, send_bytes=4):
        pass
    with custom_op("scattered", like="reduce_scatter", input=data):
        pass
    with custom_op("fence", like="barrier"):
        pass
    pair = dist.new_group([1, 2])
    with custom_op("rooted", pair, like="broadcast", input=data, root=1):
        pass
    with custom_op("on_device", like="all_reduce", send_bytes=4, device="xpu:0"):
        pass


def waits():
    with custom_op("followed", like="barrier", async_op=True) as op:
        handle = Handle()
    handle = op.follow(handle)
    assert (handle.tokens, handle.wait(answer=42)) == (7, 42)

    with custom_op("earlier", like="barrier", async_op=True) as earlier:
        pass
    with custom_op("later", like="barrier"), earlier.waiting():
        pass

    total = torch.ones(2)
    with custom_op("covering", like="all_reduce", input=total, async_op=True) as op:
        with custom_op("covered", like="barrier"):
            dist.barrier()
        work = dist.all_reduce(total, async_op=True)
    op.follow(work).wait()
    assert total[0] == dist.get_world_size()


def threads():
    """Another thread's ops are no part of a custom op."""
    other = dist.new_group()
    with custom_op("beside_thread", like="barrier"):
        thread = threading.Thread(target=dist.all_reduce, args=(torch.ones(5),), kwargs={"group": other})
        thread.start()
        thread.join()


def compiled(rank):
    """The compiler takes long to import, so only one rank uses it."""
    if rank != 1:
        with custom_op("beside_compiled", like="all_reduce", input=torch.ones(3)):
            return

    @torch.library.custom_op("library::kernel", mutates_args=())
    def kernel(data: torch.Tensor) -> torch.Tensor:
        with custom_op("in_kernel", like="all_reduce", input=data):
            return data + 1

    kernel.register_fake(torch.empty_like)

    @torch.compile(backend="eager", fullgraph=True)
    def layer(data):
        with custom_op("traced", like="all_reduce", input=data, async_op=True) as op:
            data = data * 2
        with op.waiting():
            return kernel(data)

    assert layer(torch.ones(3)).tolist() == [3, 3, 3]


def nonsense():
    for name, arguments in {
        "bad_like": {"like": "gossip"},
        "bad_length": {"send_bytes": [1]},
        "bad_sign": {"send_bytes": -4},
        "bad_multiple": {"send_bytes": 3, "dtype": torch.float32},
        "bad_size": {"send_bytes": 1 << 70},
        "bad_number": {"send_bytes": "abc"},
        "bad_root": {"like": "reduce", "root": 9},
        "bad_reduction": {"like": "reduce", "root": 0, "reduce_op": "median"},
        "bad_tensor": {"input": [1.0]},
        "bad_dtype": {"dtype": "float32"},
        "bad_device": {"device": "nowhere"},
        "bad_place": {"send_bytes": torch.empty(3, device="meta")},
        "no_group": {"group": "world"},
    }.items():
        with custom_op(name, **arguments) as op:
            op.runs_on("no stream")
    with contextlib.suppress(KeyError), custom_op("raises", like="barrier"):
        raise KeyError


def main():
    assert not commtrace.is_recording()
    rank, world, _ = start("gloo")
    print(f"recording: {commtrace.is_recording()}", flush=True)
    sizes(rank, world)
    waits()
    threads()
    compiled(rank)
    nonsense()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

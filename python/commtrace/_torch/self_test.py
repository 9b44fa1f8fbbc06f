"""Tries everything that the recorder assumes of torch's binary interface, in a process that may crash.

It needs no GPU. To see why the portable hook is being used, run `python -m commtrace._torch.self_test`.
"""

import os
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from commtrace import _native, load
from commtrace._features import is_unseen
from commtrace._settings import Settings
from commtrace._torch.native import interpreter_slots
from commtrace._torch.session import Session
from commtrace._torch.verdict import Verdict

ROOM = 1 << 20


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"expected {wanted}, found {found}")


def gpu() -> None:
    """Call torch's own GPU callbacks at the slots that the header gives, and see that the right ones answer."""
    from torch.cuda import _gpu_trace

    _native.locate_torch(Path(torch.__file__).parent / "lib")
    slots, heard = interpreter_slots(), []
    handles = {"event_record": (1, 2), "event_wait": (1, 2), "event_deletion": (1,), "device_synchronization": ()}
    handles |= {"stream_synchronization": (1,), "event_synchronization": (1,)}
    torch._C._activate_gpu_trace()
    for name in handles:
        getattr(_gpu_trace, f"register_callback_for_{name}")(lambda *args, name=name: heard.append((name, args)))
        _native.probe_gpu_trace(slots.index(f"trace_gpu_{name}"), 1, 2)
    expect(heard, list(handles.items()))


def ops() -> None:
    """Record a job of one rank with the native hook."""
    with tempfile.TemporaryDirectory() as folder:
        # A full disk must fail as an OSError, which is not held against torch.
        with tempfile.TemporaryFile(dir=folder) as room:
            room.write(bytes(ROOM))
        store = dist.HashStore()
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        session = Session(Settings(Path(folder), hook="native"), trusted=Verdict(ops=True))
        session.catch_up()
        session.groups.forget(dist.group.WORLD)  # so that the kernel has to hand the group to Python
        address = _communicate()
        _native.finish(None)
        session.unhook()
        dist.barrier()
        (rank,) = load(folder).ranks
    wanted = [
        ("all_reduce", "float64", 6, 6, True, "max", ()),
        ("all_gather", "bfloat16", 5, 5, False, None, ()),
        ("all_to_all", "int32", 8, 8, True, None, (8,)),
        ("broadcast", "float32", 3, 3, False, None, ()),
        ("all_reduce", "float32", 2, 2, True, None, ()),
    ]
    expect([(o.kind, o.dtype, o.in_count, o.out_count, o.is_async, o.reduce_op, o.in_splits) for o in rank.ops], wanted)
    expect(rank.ops[0].in_addr, address)
    waits, awaited = [wait.key for wait in rank.waits], [rank.ops[index].key for index in (0, 1, 2, 4)]
    # The last takes patches too, whose loss says nothing of the binary interface.
    expect(waits, awaited[: max(len(waits), 3)] if is_unseen("waits") else awaited)
    expect(rank.events("process")[-1]["hook"], "native")
    expect([record.get("failed", False) for record in rank.events("return")].count(True), 1)


def _communicate() -> int:
    values = torch.arange(6, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX, async_op=True).wait()
    expect(values.tolist(), list(range(6)))
    dist.all_gather([torch.empty(5, dtype=torch.bfloat16)], torch.ones(5, dtype=torch.bfloat16))
    rows = torch.ones(4, 2, dtype=torch.int32)
    work = dist.all_to_all_single(torch.empty_like(rows), rows, [4], [4], async_op=True)
    while not work.is_completed():
        pass
    options = dist.BroadcastOptions()
    options.rootRank, options.asyncOp = 7, False
    try:
        dist.group.WORLD.broadcast([torch.ones(3)], options)
    except (RuntimeError, ValueError):
        pass  # a C++ exception has come through the kernel
    else:
        raise AssertionError("a broadcast from a rank that does not exist raised no error")
    weight = torch.ones(2, requires_grad=True)
    weight.register_hook(lambda grad: dist.all_reduce(grad.clone(), async_op=True).get_future() and None)
    weight.sum().backward()
    return int(values.data_ptr())


def run(part: Callable[[], None]) -> None:
    """Run a part in a child of its own, so that its crash does not fail the other."""
    if (child := os.fork()) == 0:
        try:
            part()
            print(f"passed {part.__name__}", flush=True)
        except Exception as error:
            kind = "OSError" if isinstance(error, OSError) else type(error).__name__
            print(f"failed {part.__name__}: {kind}: {' '.join(str(error).split())[:300]}", flush=True)
        os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print(f"failed {part.__name__}: it ended with status {status}", flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("began", flush=True)
    run(gpu)
    run(ops)

"""Each op as calls on a process group. They are prepared before the run, with their tensors and options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from commtrace._replay.brief import Comm, Custom, Form, Item
from commtrace._replay.hardware import Hardware
from commtrace._replay.kernels import Kernel

Tensor = Any

# What every library takes. Other data is moved as bytes.
COMMON = {
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "Bf16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
# An unsigned number is reduced as the signed one with its bits.
REDUCED = COMMON | {
    "I16": torch.int16,
    "U16": torch.int16,
    "U32": torch.int32,
    "U64": torch.int64,
    "F8E4m3": torch.float8_e4m3fn,
    "F8E5m2": torch.float8_e5m2,
}


def _method(*names: str) -> str:
    return next(name for name in names if hasattr(dist.ProcessGroup, name))


ALL_GATHER = _method("all_gather_single", "_allgather_base")
REDUCE_SCATTER = _method("reduce_scatter_single", "_reduce_scatter_base")
ALL_TO_ALL = _method("all_to_all_single", "alltoall_base")


@dataclass
class PreparedCall:
    """How to launch a form. Each of `calls` takes the group and returns a Work or None."""

    comm: int
    queue: int
    coalesces: bool
    before: list[Callable[[], object]] = field(default_factory=list)
    calls: list[Callable[[Any], Any]] = field(default_factory=list)
    kernels: list[Callable[[Any], Any]] = field(default_factory=list)
    """Calls of the user's functions. They are in no batch, since they may begin their own."""
    after: list[Callable[[], object]] = field(default_factory=list)

    def call(self, method: str, *arguments: object) -> None:
        self.calls.append(methodcaller(method, *arguments))


class CallBuilder:
    """Prepares the calls of each form. Where the library lacks an op it takes an equivalent, and says so in `notes`."""

    def __init__(self, hardware: Hardware, pool: Tensor, premul_factor: int, kernels: Mapping[str, Kernel]) -> None:
        self._hardware, self._pool, self._factor, self._kernels = hardware, pool, premul_factor, kernels
        self._is_gloo = hardware.library == "gloo"
        self._widened: dict[object, Tensor] = {}
        self.notes: set[str] = set()

    def prepare(self, form: Form, comm: Comm) -> PreparedCall:
        items = form["items"]
        # Outside a batch, a message would get a second communicator. An uneven op is a batch in itself.
        is_batch = _is_message(items[0]) or (len(items) > 1 and not any(item["is_uneven"] for item in items))
        prepared = PreparedCall(form["comm"], form["queue"], is_batch and not self._hardware.on_host)
        items = []
        for item in form["items"]:
            if (custom := item["custom"]) and custom["name"] in self._kernels:
                prepared.kernels.append(self._kernel_call(item, custom, comm["size"]))
            else:
                items.append(item)
        if self._is_gloo:
            items = self._copy_own_messages(prepared, items, comm["position"])
        for item in items:
            (self._reduce if item["reduction"] else self._move)(prepared, item)
        return prepared

    def _kernel_call(self, item: Item, custom: Custom, size: int) -> Callable[[Any], Any]:
        """`size` is that of the group which the function gets."""
        dtype = getattr(torch, custom["dtype"], None)
        if not isinstance(dtype, torch.dtype):
            raise RuntimeError(f"custom op {custom['name']} is of {custom['dtype']}, which this torch does not have")
        splits = [custom["out_splits"], custom["in_splits"]]
        if _is_message(item):
            splits = [[sum(shares) * (other == item["peer"]) for other in range(size)] for shares in splits]
        target, source = self._view(item["output"], dtype), self._view(item["input"], dtype)
        return partial(self._kernels[custom["name"]].call, target, source, *splits)

    def _note(self, lack: str, instead: str) -> None:
        self.notes.add(f"on {self._hardware.library}, {lack} is replayed as {instead}")

    def _view(self, extent: list[int], dtype: torch.dtype) -> Tensor:
        return self._pool.narrow(0, *extent).view(dtype)

    def _options(self, prepared: PreparedCall, kind: Callable[[], Any], **fields: object) -> Any:
        """A sync op runs on the current stream, which is its queue's. A batch ends on the library's own."""
        options = kind()
        for name, value in (fields | {"asyncOp": prepared.coalesces or self._hardware.on_host}).items():
            setattr(options, name, value)
        return options

    def _copy_own_messages(self, prepared: PreparedCall, items: list[Item], position: int) -> list[Item]:
        """Returns the other items."""
        sends, receives = ([it for it in items if (it["kind"], it["peer"]) == (kind, position)] for kind in _MESSAGES)
        if not sends or [it["input"][1] for it in sends] != [it["output"][1] for it in receives]:
            return items
        self._note("a message from a rank to itself", "a copy")
        for send, receive in zip(sends, receives, strict=True):
            target, source = self._view(receive["output"], torch.uint8), self._view(send["input"], torch.uint8)
            prepared.before.append(partial(target.copy_, source))
        return [item for item in items if item not in sends + receives]

    def _move(self, prepared: PreparedCall, item: Item) -> None:
        kind, root, dtype = item["kind"], item["root"], COMMON.get(item["element"], torch.uint8)
        source, target = self._view(item["input"], dtype), self._view(item["output"], dtype)
        sent, received = _counts(item["sent"], dtype), _counts(item["received"], dtype)
        options, is_root = partial(self._options, prepared), item["position"] == root
        if kind == "send":
            prepared.call("send", [source], item["peer"], 0)
        elif kind == "recv":
            prepared.call("recv", [target], item["peer"], 0)
        elif kind == "barrier" and self._hardware.on_host:
            prepared.call("barrier", options(c10d.BarrierOptions, device=self._hardware.device))
        elif kind == "barrier":
            # This is torch's own barrier on a device, less the host's wait for it, which the plan has.
            prepared.call("allreduce", [self._view([item["output"][0], 4], dtype)], options(c10d.AllreduceOptions))
        elif kind == "broadcast":
            prepared.call("broadcast", [target], options(c10d.BroadcastOptions, rootRank=root, rootTensor=0))
        elif kind == "all_gather" and not item["is_uneven"]:
            prepared.call(ALL_GATHER, target, source, options(c10d.AllgatherOptions))
        elif kind == "all_gather" and not self._is_gloo:
            prepared.call("allgather", [list(target.split(received))], [source], options(c10d.AllgatherOptions))
        elif kind == "all_gather":
            self._note("an all_gather of uneven shares", "a broadcast from each rank")
            shares = target.split(received)
            prepared.before.append(partial(shares[item["position"]].copy_, source))
            for owner, share in enumerate(shares):
                prepared.call("broadcast", [share], options(c10d.BroadcastOptions, rootRank=owner, rootTensor=0))
        elif kind == "gather" and not item["is_uneven"]:
            targets = [list(target.split(received))] if is_root else []
            prepared.call("gather", targets, [source], options(c10d.GatherOptions, rootRank=root))
        elif kind == "scatter" and not item["is_uneven"]:
            sources = [list(source.split(sent))] if is_root else []
            prepared.call("scatter", [target], sources, options(c10d.ScatterOptions, rootRank=root))
        else:
            if kind != "all_to_all":
                self._note(f"a {kind} of uneven shares", "an all_to_all")
            prepared.call(ALL_TO_ALL, target, source, received, sent, options(c10d.AllToAllOptions))

    def _reduce(self, prepared: PreparedCall, item: Item) -> None:
        kind, dtype = item["kind"], REDUCED[item["element"]]
        source, target = self._view(item["input"], dtype), self._view(item["output"], dtype)
        sent, result = _counts(item["sent"], dtype), target
        if wide := self._wider(dtype):
            self._note(f"a reduction of {_name(dtype)}", f"one of {_name(wide)}, which moves twice the bytes")
            narrow, source, target = source, self._widen(item["input"], dtype), self._widen(item["output"], dtype)
            prepared.before.append(partial(source.copy_, narrow))
        options = partial(self._options, prepared, reduceOp=self._operator(prepared, item, target))
        if kind == "all_reduce":
            prepared.call("allreduce", [target], options(c10d.AllreduceOptions))
        elif kind == "reduce":
            prepared.call("reduce", [target], options(c10d.ReduceOptions, rootRank=item["root"], rootTensor=0))
        elif item["is_uneven"]:
            prepared.call("reduce_scatter", [target], [list(source.split(sent))], options(c10d.ReduceScatterOptions))
        else:
            prepared.call(REDUCE_SCATTER, target, source, options(c10d.ReduceScatterOptions))
        if wide:
            prepared.after.append(partial(result.copy_, target))

    def _wider(self, dtype: torch.dtype) -> torch.dtype | None:
        """The type to reduce instead, if the library cannot reduce this one."""
        if dtype == torch.int16:
            return torch.int32
        return torch.float16 if self._is_gloo and dtype.is_floating_point and dtype.itemsize == 1 else None

    def _widen(self, extent: list[int], dtype: torch.dtype) -> Tensor:
        """A wider buffer that stands for a stretch of the pool."""
        if (key := (*extent, dtype)) not in self._widened:
            self._widened[key] = self._pool.new_zeros(extent[1] // dtype.itemsize, dtype=self._wider(dtype))
        return self._widened[key]

    def _operator(self, prepared: PreparedCall, item: Item, target: Tensor) -> Any:
        reduction = item["reduction"] or "sum"
        if reduction == "premul_sum":
            if self._hardware.is_nccl and target.dtype in (torch.float16, torch.float32, torch.float64):
                return c10d._make_nccl_premul_sum(float(self._factor))
            self._note("premul_sum" + f" of {_name(target.dtype)}" * self._hardware.is_nccl, "a sum and a product")
            # Not every device can multiply 8-bit floats.
            prepared.after.append(lambda: target.copy_(target.float() * self._factor))
        elif reduction == "avg" and self._is_gloo:
            self._note("avg", "a sum and a division")
            rounding = None if target.is_floating_point() else "trunc"
            prepared.after.append(partial(target.div_, item["size"], rounding_mode=rounding))
        else:
            return getattr(dist.ReduceOp, reduction.upper())
        return dist.ReduceOp.SUM


_MESSAGES = ("send", "recv")


def _is_message(item: Item) -> bool:
    return item["kind"] in _MESSAGES


def _counts(shares: list[int], dtype: torch.dtype) -> list[int]:
    return [share // dtype.itemsize for share in shares]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

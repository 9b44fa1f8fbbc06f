"""Records torch's symmetric-memory collectives as custom ops.

They are `symm_mem::` ops, and no `c10d::` op lies beneath them. Under either hook each gets a Python kernel, which
eager and compiled code both go through. Some exist only once the job has imported their module.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from commtrace import _native
from commtrace._custom import CustomOp, Like, custom_op
from commtrace._features import Feature
from commtrace._guard import own
from commtrace._imports import when_imported
from commtrace._patches import Patches, hide_from_compiler
from commtrace._torch import dispatch
from commtrace._torch.declarations import REDUCTIONS

MODULE = "torch.distributed._symmetric_memory"
SYMMETRIC_OPS = Feature("symmetric-memory ops are not in the trace", "ops")
UNUSED_OPS = Feature(SYMMETRIC_OPS.without)
"""The same, in a job that has not imported their module, and so has no memory to run them on."""
SYMMETRIC_WAITS = Feature("the waits for symmetric-memory ops are not seen", "waits")

Arguments = Mapping[str, Any]


def _tensors(given: Arguments) -> dict[str, Any]:
    def first(*names: str) -> Any:
        return next((given[name] for name in names if isinstance(given.get(name), torch.Tensor)), None)

    return {
        "input": first("local_input", "input", "tensor", "in_tile", "A"),
        "output": first("out", "output", "out_tile"),
    }


def _in_place(given: Arguments) -> dict[str, Any]:
    return {"input": given["input"], "output": given["input"]}


def _product(given: Arguments) -> dict[str, Any]:
    """What is reduced is A @ B, which is never whole in memory."""
    a, dtype = given["A"], given.get("out_dtype") or given["A"].dtype
    count = a.shape[:-1].numel() * given["B"].shape[-1]
    return {"send_bytes": count * dtype.itemsize, "dtype": dtype, "device": a.device}


def _no_sizes(given: Arguments) -> dict[str, Any]:
    """For splits that are on the device, where reading them would stop the host, and shares that fit no kind."""
    tensor = next(value for value in given.values() if isinstance(value, torch.Tensor))
    return {"dtype": tensor.dtype, "device": tensor.device}


@dataclass(frozen=True)
class Form:
    like: Like | None
    sizes: Callable[[Arguments], dict[str, Any]] = _tensors
    is_async: bool = False


FORMS = {
    "one_shot_all_reduce": Form("all_reduce"),
    "one_shot_all_reduce_out": Form("all_reduce"),
    "one_shot_all_reduce_copy": Form("all_reduce"),
    "one_shot_all_reduce_copy_out": Form("all_reduce"),
    "two_shot_all_reduce_": Form("all_reduce", _in_place),
    "two_shot_all_reduce_out": Form("all_reduce"),
    "multimem_all_reduce_": Form("all_reduce", _in_place),
    "multimem_one_shot_all_reduce": Form("all_reduce"),
    "multimem_one_shot_all_reduce_out": Form("all_reduce"),
    "multimem_one_shot_reduce_out": Form("reduce"),
    "tile_reduce": Form("reduce"),
    "multi_root_tile_reduce": Form(None, _no_sizes),
    "nvshmem_broadcast": Form("broadcast", _in_place),
    "multimem_all_gather_out": Form("all_gather"),
    "fused_all_gather_matmul": Form("all_gather"),
    "fused_all_gather_scaled_matmul": Form("all_gather"),
    "_low_contention_all_gather": Form("all_gather", is_async=True),
    "_low_contention_all_gather_ce_multicast": Form("all_gather", is_async=True),
    "_low_contention_all_gather_ce_multicast_out": Form("all_gather", is_async=True),
    "reduce_scatter_out": Form("reduce_scatter"),
    "fused_matmul_reduce_scatter": Form("reduce_scatter", _product),
    "fused_scaled_matmul_reduce_scatter": Form("reduce_scatter", _product),
    "_low_contention_reduce_scatter": Form("reduce_scatter", is_async=True),
    "nccl_reduce_scatter_offset": Form(None, _no_sizes),
    "nvshmem_all_to_all": Form("all_to_all"),
    "nccl_all_to_all_nd": Form("all_to_all"),
    "all_to_all_vdev": Form("all_to_all", _no_sizes),
    "all_to_all_vdev_2d": Form("all_to_all", _no_sizes),
    "all_to_all_vdev_2d_offset": Form("all_to_all", _no_sizes),
}
LOCAL = ("_async_input_mm", "_rendezvous", "get_remote_tensors", "memset32_", "stream_write_value32_")
"""These move nothing between ranks. Any op that is in neither list gets a note: most are one-sided."""


class _Thread(threading.local):
    op: CustomOp | None = None
    """The async op that it is in."""


_thread = _Thread()


def install(patches: Patches) -> None:
    hooked = set(LOCAL)

    def hook_ops(feature: Feature) -> None:
        with patches.of(feature) as part:
            hooked.update(_hook_new_ops(dispatch.library(part, "symm_mem"), hooked))

    def hook_module() -> None:
        hook_ops(SYMMETRIC_OPS)
        with patches.of(SYMMETRIC_WAITS) as part:
            _patch_work(part, sys.modules[MODULE].Work)

    hook_ops(UNUSED_OPS)
    patches.on_undo(when_imported({MODULE: hook_module}).cancel)


def _hook_new_ops(library: torch.library.Library, hooked: set[str]) -> list[str]:
    new = []
    for full_name in set(dispatch.op_names("symm_mem")) - hooked:
        name, _, overload = full_name.partition(".")
        # An op can have a kernel before it has a schema.
        if (op := getattr(getattr(torch.ops.symm_mem, name, None), overload or "default", None)) is None:
            continue
        new.append(full_name)
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"symm_mem::{full_name}", "BackendSelect"):
            library.impl(op, _kernel(op, name, FORMS.get(full_name)), "BackendSelect", with_keyset=True)
    return new


def _kernel(op: Any, name: str, form: Form | None) -> Callable[..., Any]:
    names, (redispatch, below) = dispatch.argument_names(op), dispatch.next_kernel(op)
    has_key, meta = torch._C.DispatchKeySet.has, torch._C.DispatchKey.Meta

    @hide_from_compiler
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler runs ops on tensors without data.
        if has_key(keys, meta) or _native.in_custom_op():
            return redispatch(keys & below, *args, **kwargs)
        with _declare(f"symm_mem::{name}", form, dict(zip(names, args, strict=False), **kwargs)) as declared:
            _thread.op = declared if form and form.is_async else None
            try:
                return redispatch(keys & below, *args, **kwargs)
            finally:
                _thread.op = None

    return kernel


def _declare(name: str, form: Form | None, given: Arguments) -> CustomOp:
    if form is None:
        _native.note(f"calls of {name} are not in the trace, which has only the symmetric-memory ops of whole groups")
        return CustomOp()
    try:
        group = given["group_name"]
        group = c10d._resolve_process_group(group) if isinstance(group, str) else group
        reduce_op = given.get("reduce_op") if given.get("reduce_op") in REDUCTIONS else None
        fields: dict[str, Any] = form.sizes(given) | {"root": given.get("root"), "reduce_op": reduce_op}
        if form.like == "all_gather" and fields["output"] is None:
            # Left open, the shares would be taken to be uneven by design, and ranks that differ would pass.
            share = fields["input"].numel() * fields["input"].element_size()
            fields |= {"send_bytes": share, "recv_bytes": share * group.size()}
    except own(Exception):
        _native.note(f"calls of {name} are missing: their arguments were not understood")
        _native.mark_unseen("ops")
        return CustomOp()
    return custom_op(name, group, like=form.like, async_op=form.is_async, **fields)


def _patch_work(patches: Patches, work: Any) -> None:
    """An async op ends by making a `Work` on its own stream, and `wait_tensor` calls that one's `wait`."""
    make, block = work.__init__, work.wait

    @patches.replace(work)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        if op := _thread.op:
            self._commtrace_op = op
            if torch.cuda.is_initialized():
                op.runs_on(torch.cuda.current_stream())

    @patches.replace(work)
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        with vars(self).get("_commtrace_op", CustomOp()).waiting():
            return block(self, *args, **kwargs)

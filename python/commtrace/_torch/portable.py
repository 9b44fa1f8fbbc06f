"""The portable hook: a Python kernel on each op, and patches on the ways to wait from Python.

It cannot see C++ wait. For the waits that DDP and the functional collectives make there, it goes by what they are
known to do.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from commtrace import _native
from commtrace._guard import contained
from commtrace._patches import Patches, hide_from_compiler
from commtrace._torch.backward import is_engine_frame
from commtrace._torch.groups import Groups
from commtrace._torch.native import argument_names, c10d_ops

MAX_OUTPUTS = 4096
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


class _Thread(threading.local):
    waits_at_once = False
    """Whether it is in a C++ function that waits for each op that it issues."""
    wait: _native.Call | None = None

    def leave_wait(self, failed: bool = False) -> None:
        if self.wait:
            self.wait.leave(failed)
            self.wait = None


_thread = _Thread()
_outputs: dict[int, _native.Handle] = {}
"""By storage: the latest op to write there. That is how `wait_tensor` finds its op."""


def install(patches: Patches, groups: Groups) -> None:
    library = torch.library.Library("c10d", "IMPL")
    patches.on_undo(library._destroy)
    for name, op in c10d_ops().items():
        if form := _native.Form.of(name, argument_names(op)):
            library.impl(op, _kernel(op, form, groups), "BackendSelect", with_keyset=True)

    functional = torch.library.Library("_c10d_functional", "IMPL")
    patches.on_undo(functional._destroy)
    patches.on_undo(_outputs.clear)
    for name in ("wait_tensor", "wait_tensors"):
        if packet := getattr(torch.ops._c10d_functional, name, None):
            functional.impl(packet.default, _wait_kernel(packet.default), "BackendSelect", with_keyset=True)

    _patch_work(patches)
    _waits_at_once(patches, dist, "_broadcast_coalesced")
    _waits_at_once(patches, dist, "_verify_params_across_processes")
    _waits_at_once(patches, dist.Reducer, "_rebuild_buckets")


def _kernel(op: Any, form: _native.Form, groups: Groups) -> Callable[..., Any]:
    group_at = argument_names(op).index("process_group")

    @hide_from_compiler
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        _thread.leave_wait()
        with _native.enter_op(form, _meet(groups, args[group_at]) or 0, args) as call:
            result = op.redispatch(keys & _BELOW, *args, **kwargs)
        if handle := call.handle:
            _follow(handle, args[0], result, is_engine_frame(sys._getframe().f_back))
        return result

    return kernel


@contained
def _meet(groups: Groups, boxed: object) -> int:
    group = dist.ProcessGroup.unbox(boxed)
    groups.meet(group)
    return int(group._id())


@contained
def _follow(handle: _native.Handle, outputs: Any, result: Any, from_engine: bool) -> None:
    boxed = result[-1] if isinstance(result, tuple) else result
    work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    if work is None:
        return
    handle.attach(work, False)
    if _thread.waits_at_once:
        _thread.wait = _native.enter_wait([handle])
    elif from_engine:
        handle.take_future()
    for storage in _storages(outputs):
        _outputs.pop(storage, None)
        _outputs[storage] = handle
    for storage in list(_outputs)[: MAX_OUTPUTS // 2] if len(_outputs) > MAX_OUTPUTS else ():
        _outputs.pop(storage, None)


def _storages(tensors: Any) -> list[int]:
    tensors = tensors if isinstance(tensors, list) else [tensors]
    return [it.untyped_storage()._cdata for it in tensors if isinstance(it, torch.Tensor) and torch._C._has_storage(it)]


def _wait_kernel(op: Any) -> Callable[..., Any]:
    @hide_from_compiler
    def kernel(keys: Any, tensors: Any) -> Any:
        with _native.enter_wait(_unawaited(tensors) or []):
            return op.redispatch(keys & _BELOW, tensors)

    return kernel


@contained
def _unawaited(tensors: Any) -> list[_native.Handle]:
    handles = dict.fromkeys(_outputs.pop(storage, None) for storage in _storages(tensors))
    return [handle for handle in handles if handle and not handle.awaited]


def _patch_wait(patches: Patches, work: Any) -> None:
    block = work.wait

    @patches.replace(work)
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        handle = _native.Handle.of(self)
        learns_source = handle and handle.any_source and not handle.awaited
        with _native.enter_wait([handle] if handle else [], blocks=any(args) or any(kwargs.values())):
            completed = block(self, *args, **kwargs)
        if handle and learns_source and completed:
            handle.received_from(self._source_rank())
        return completed


def _patch_work(patches: Patches) -> None:
    poll = dist.Work.is_completed
    _patch_wait(patches, dist.Work)
    for work in dist.Work.__subclasses__():
        # A library may bind a class of its own, whose wait goes straight to C++.
        if "wait" in vars(work) and not inspect.isfunction(work.wait):
            _patch_wait(patches, work)

    @patches.replace(dist.Work)
    def is_completed(self: Any) -> Any:
        completed = poll(self)
        if completed and (handle := _native.Handle.of(self)):
            handle.found_complete()
        return completed


def _waits_at_once(patches: Patches, owner: object, name: str) -> None:
    original = getattr(owner, name)

    @patches.replace(owner, name)
    def waiting(*args: Any, **kwargs: Any) -> Any:
        _thread.waits_at_once, failed = True, True
        try:
            result, failed = original(*args, **kwargs), False
        finally:
            _thread.waits_at_once = False
            _thread.leave_wait(failed)
        return result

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
from commtrace._features import Feature
from commtrace._patches import Patches, hide_from_compiler
from commtrace._torch import dispatch
from commtrace._torch.backward import is_engine_frame
from commtrace._torch.dispatch import OPS, argument_names
from commtrace._torch.groups import Groups

MAX_OUTPUTS = 4096

WORK_WAITS = Feature("some waits on a Work are not seen", "waits")
TENSOR_WAITS = Feature("the waits of functional collectives are not seen", "waits")
SET_UP_WAITS = Feature("DDP's waits while it sets itself up are not seen", "waits")
SENDERS = Feature("the sender of a receive from any source is not seen")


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
_work_classes: set[type] = set()
"""Those whose `wait` has been looked at."""


def install(patches: Patches, groups: Groups) -> None:
    with patches.of(OPS) as part:
        library = dispatch.library(part, "c10d")
        for name, op in dispatch.c10d_ops().items():
            if form := _native.Form.of(name, argument_names(op)):
                library.impl(op, _kernel(op, form, groups, patches), "BackendSelect", with_keyset=True)

    patches.on_undo(_outputs.clear)
    patches.on_undo(_work_classes.clear)
    with patches.of(TENSOR_WAITS) as part:
        library, functional = dispatch.library(part, "_c10d_functional"), torch.ops._c10d_functional
        # Only later releases have the second.
        for packet in filter(None, (functional.wait_tensor, getattr(functional, "wait_tensors", None))):
            library.impl(packet.default, _wait_kernel(packet.default), "BackendSelect", with_keyset=True)

    for patch in (_patch_waits, _patch_is_completed):
        with patches.of(WORK_WAITS) as part:
            patch(part)
    for name in ("_broadcast_coalesced", "_verify_params_across_processes"):
        with patches.of(SET_UP_WAITS) as part:
            _waits_at_once(part, dist, name)
    with patches.of(SET_UP_WAITS) as part:
        _waits_at_once(part, dist.Reducer, "_rebuild_buckets")


def _kernel(op: Any, form: _native.Form, groups: Groups, patches: Patches) -> Callable[..., Any]:
    group_at, (redispatch, below) = argument_names(op).index("process_group"), dispatch.next_kernel(op)

    @hide_from_compiler
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        _thread.leave_wait()
        with _native.enter_op(form, _meet(groups, args, group_at) or 0, args) as call:
            result = redispatch(keys & below, *args, **kwargs)
        if handle := call.handle:
            _follow(patches, handle, args[0], result, is_engine_frame(sys._getframe().f_back))
        return result

    return kernel


@OPS.contained
def _meet(groups: Groups, args: tuple[object, ...], group_at: int) -> int:
    group = dist.ProcessGroup.unbox(args[group_at])
    groups.meet(group)
    return _native.address_of(group)


@WORK_WAITS.contained
def _follow(patches: Patches, handle: _native.Handle, outputs: Any, result: Any, from_engine: bool) -> None:
    boxed = result[-1] if isinstance(result, tuple) else result
    work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    if work is None:
        return
    handle.attach(work, False)
    if type(work) not in _work_classes:
        with patches.of(WORK_WAITS) as part:
            _meet_work_class(part, type(work))
    if _thread.waits_at_once:
        _thread.wait = _native.enter_wait([handle], is_guessed=True)
    elif from_engine:
        handle.take_future(True)
        _native.expect_future()
    for storage in _storages(outputs) or ():
        _outputs.pop(storage, None)
        _outputs[storage] = handle
    for storage in list(_outputs)[: MAX_OUTPUTS // 2] if len(_outputs) > MAX_OUTPUTS else ():
        _outputs.pop(storage, None)


@TENSOR_WAITS.contained
def _storages(tensors: Any) -> list[int]:
    tensors = tensors if isinstance(tensors, list) else [tensors]
    return [it.untyped_storage()._cdata for it in tensors if isinstance(it, torch.Tensor) and torch._C._has_storage(it)]


def _wait_kernel(op: Any) -> Callable[..., Any]:
    redispatch, below = dispatch.next_kernel(op)

    @hide_from_compiler
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _native.enter_wait(_unawaited(*args, *kwargs.values()) or []):
            return redispatch(keys & below, *args, **kwargs)

    return kernel


@TENSOR_WAITS.contained
def _unawaited(tensors: Any, *_later: object) -> list[_native.Handle]:
    handles = dict.fromkeys(_outputs.pop(storage, None) for storage in _storages(tensors) or ())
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
            _write_sender(handle, self)
        return completed


@SENDERS.contained
def _write_sender(handle: _native.Handle, work: Any) -> None:
    handle.received_from(work._source_rank())


def _patch_waits(patches: Patches) -> None:
    _work_classes.add(dist.Work)
    _patch_wait(patches, dist.Work)
    for work in dist.Work.__subclasses__():
        # Other classes are met at their first op, but a coalescing block's Work does not come through a kernel.
        if not inspect.isfunction(work.wait):
            _meet_work_class(patches, work)


def _meet_work_class(patches: Patches, work: type) -> None:
    """A library may have a class of its own, whose `wait` does not call the one that is patched."""
    definer = next((it for it in work.__mro__ if "wait" in vars(it)), work)
    is_new = definer not in _work_classes
    _work_classes.update((work, definer))
    if is_new:
        _patch_wait(patches, definer)


def _patch_is_completed(patches: Patches) -> None:
    poll = dist.Work.is_completed

    @patches.replace(dist.Work)
    def is_completed(self: Any, *args: Any, **kwargs: Any) -> Any:
        completed = poll(self, *args, **kwargs)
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

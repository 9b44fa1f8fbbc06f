"""Follows an op's future, and the futures made from it, to where the job waits for one."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from commtrace import _native
from commtrace._patches import Patches

Future = Any

_ops: "weakref.WeakKeyDictionary[Future, list[_native.Handle]]" = weakref.WeakKeyDictionary()
"""The ops that must complete before each future does."""


def install(patches: Patches) -> None:
    future_of, collect = dist.Work.get_future, torch._C._collect_all
    block, poll = torch._C.Future.wait, torch._C.Future.done

    @patches.replace(dist.Work)
    def get_future(self: Any) -> Future:
        future = future_of(self)
        if handle := _native.Handle.of(self):
            handle.take_future()
            _ops[future] = [handle]
        return future

    @patches.replace(torch._C)
    def _collect_all(futures: list[Future]) -> Future:
        return _follow(collect(futures), [handle for future in futures for handle in _ops.get(future, ())])

    @patches.replace(torch._C.Future)
    def wait(self: Future) -> Any:
        with _native.enter_wait(_ops.pop(self, ()), by_future=True):
            return block(self)

    @patches.replace(torch._C.Future)
    def done(self: Future) -> Any:
        is_done = poll(self)
        if is_done:
            _write_waits([handle for handle in _ops.get(self, ()) if not handle.awaited])
        return is_done

    _patch_chaining(patches, "then")
    _patch_chaining(patches, "add_done_callback")
    _patch_join(patches, "_run_comm_hook")
    _patch_join(patches, "_run_allreduce_hook")


def _follow(future: Future, handles: list[_native.Handle]) -> Future:
    if future is not None and handles:
        _ops[future] = handles
    return future


def _write_waits(handles: list[_native.Handle]) -> None:
    _native.enter_wait(handles, by_future=True).leave(False)


def _patch_chaining(patches: Patches, name: str) -> None:
    """A callback runs after its op, on a thread or stream of the library's. That is where its wait is written."""
    original = getattr(torch._C.Future, name)

    @patches.replace(torch._C.Future, name, runs_job=True)
    def chain(self: Future, callback: Callable[[Future], Any]) -> Future:
        handles = _ops.get(self, [])

        def after_wait(future: Future) -> Any:
            _write_waits([handle for handle in handles if not handle.awaited and not handle.bracketed])
            return callback(future)

        return _follow(original(self, after_wait if handles else callback), handles)


def _patch_join(patches: Patches, name: str) -> None:
    """Under `join()`, a rank that is out of data has DDP issue an op from C++, and waits for its future in Python."""
    original = getattr(dist.Reducer, name)

    @patches.replace(dist.Reducer, name, runs_job=True)
    def run_hook(*args: Any, **kwargs: Any) -> Future:
        _native.watch_for_op()
        future = original(*args, **kwargs)
        handle = _native.take_last_op()
        return _follow(future, [handle] if handle else [])

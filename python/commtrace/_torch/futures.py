"""Follows an op's future, and the futures made from it, to where the job waits for one."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import weak_key
from commtrace._patches import Patches

Future = Any

FUTURES = Feature("some waits for an op's future are not seen", "waits")
JOIN = Feature("DDP's waits under join() are not seen", "waits")

_ops: dict[weakref.ref[Future], list[_native.Handle]] = {}
"""The ops that must complete before each future does."""


def install(patches: Patches) -> None:
    for patch in (_patch_get_future, _patch_collect, _patch_wait, _patch_done):
        with patches.of(FUTURES) as part:
            patch(part)
    for name in ("then", "add_done_callback"):
        with patches.of(FUTURES) as part:
            _patch_chaining(part, name)
    for name in ("_run_comm_hook", "_run_allreduce_hook"):
        with patches.of(JOIN) as part:
            _patch_join(part, name)


def _patch_get_future(patches: Patches) -> None:
    future_of = dist.Work.get_future

    @patches.replace(dist.Work)
    def get_future(self: Any, *args: Any, **kwargs: Any) -> Future:
        with _native.enter_get_future():
            future = future_of(self, *args, **kwargs)
        if handle := _native.Handle.of(self):
            handle.take_future(False)
            _follow(future, [handle])
        return future


def _patch_collect(patches: Patches) -> None:
    collect = torch._C._collect_all

    @patches.replace(torch._C)
    def _collect_all(*args: Any, **kwargs: Any) -> Future:
        future = collect(*args, **kwargs)
        _follow(future, _collected(*args, *kwargs.values()))
        return future


@FUTURES.contained
def _collected(futures: list[Future], *_later: object) -> list[_native.Handle]:
    if not isinstance(futures, list | tuple):
        raise TypeError(f"_collect_all was given a {type(futures).__name__}")
    return [handle for future in futures for handle in _ops.get(weakref.ref(future), ())]


def _patch_wait(patches: Patches) -> None:
    block = torch._C.Future.wait

    @patches.replace(torch._C.Future)
    def wait(self: Future, *args: Any, **kwargs: Any) -> Any:
        with _native.enter_wait(_ops.pop(weakref.ref(self), ()), by_future=True):
            return block(self, *args, **kwargs)


def _patch_done(patches: Patches) -> None:
    poll = torch._C.Future.done

    @patches.replace(torch._C.Future)
    def done(self: Future, *args: Any, **kwargs: Any) -> Any:
        is_done = poll(self, *args, **kwargs)
        if is_done:
            _write_waits([handle for handle in _ops.get(weakref.ref(self), ()) if not handle.awaited])
        return is_done


@FUTURES.contained
def _follow(future: Future, handles: list[_native.Handle] | None) -> None:
    if future is not None and handles:
        _ops[weak_key(_ops, future)] = handles


def _write_waits(handles: list[_native.Handle]) -> None:
    _native.enter_wait(handles, by_future=True).leave(False)


def _patch_chaining(patches: Patches, name: str) -> None:
    """A callback runs after its op, on a thread or stream of the library's. That is where its wait is written."""
    original = getattr(torch._C.Future, name)

    @patches.replace(torch._C.Future, name, runs_job=True)
    def chain(self: Future, *args: Any, **kwargs: Any) -> Future:
        if handles := _ops.get(weakref.ref(self)):
            if not any(map(callable, (*args, *kwargs.values()))):
                FUTURES.lose(TypeError(f"{name} was given no callback"))
            args = tuple(_after_waits(handles, given) for given in args)
            kwargs = {key: _after_waits(handles, given) for key, given in kwargs.items()}
        future = original(self, *args, **kwargs)
        _follow(future, handles)
        return future


def _after_waits(handles: list[_native.Handle], callback: Any) -> Any:
    """An argument that is no callback stays as it is."""

    def after_wait(*args: Any, **kwargs: Any) -> Any:
        _write_waits([handle for handle in handles if not handle.awaited and not handle.bracketed])
        for handle in handles:
            handle.future_completed()
        return callback(*args, **kwargs)

    return after_wait if callable(callback) else callback


def _patch_join(patches: Patches, name: str) -> None:
    """Under `join()`, a rank that is out of data has DDP issue an op from C++, and waits for its future in Python."""
    original = getattr(dist.Reducer, name)

    @patches.replace(dist.Reducer, name, runs_job=True)
    def run_hook(*args: Any, **kwargs: Any) -> Future:
        _native.watch_for_op()
        future = original(*args, **kwargs)
        handle = _native.take_last_op()
        _follow(future, [handle] if handle else [])
        return future

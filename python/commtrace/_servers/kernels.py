"""Adapters that record a library's own kernels as custom ops, or else say that they are not recorded."""

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from commtrace import _native
from commtrace._custom import Like
from commtrace._features import Feature
from commtrace._patches import Patches
from commtrace._servers.adapter import Adapter, Arguments, Entered, Keywords, Recording, Target, adapter, is_compiling

_groups: dict[int, "weakref.ref[Any]"] = {}
"""The group of each workspace, by its id, or by its value if it is an address. A new one takes the place of an old."""


def kernel(module: str, path: str, name: str, like: Like | None, read: Callable[..., tuple[Any, Any]]) -> Adapter:
    """A collective on the current stream. `read` gives its group, or None for one that is not known, and its input."""

    def wrap(target: Target, _feature: Feature, recording: Recording) -> None:
        from_call = target.reader(read)

        def enter(args: Arguments, kwargs: Keywords) -> Entered | None:
            group, tensor = from_call(args, kwargs)
            if group is None:
                note_unknown_group(name)
                return None
            return recording.custom_ops.enter_even(name, like, group, tensor, tensor.numel(), tensor.dtype, False)

        target.around(enter, Feature(f"some calls of {name} are missing", "ops"), issues_ops=True)

    return adapter(module, path, f"{name} is not recorded", wrap)


def workspace(module: str, path: str, read: Callable[..., Any], made: Callable[[Any, Any], Any]) -> Adapter:
    """A function that sets up what later calls name in place of a group. `read` gives the group, and `made` the
    workspace, from the call's first argument and its result."""

    def wrap(target: Target, feature: Feature, _recording: Recording) -> None:
        from_call = target.reader(read)

        def keep(seen: tuple[Any, Any], result: Any) -> None:
            group, first = seen
            key = _key(made(first, result))
            if isinstance(group, torch.distributed.ProcessGroup):
                _groups[key] = weakref.ref(group)
            else:
                _groups.pop(key, None)

        target.watch(feature, lambda args, kwargs: (from_call(args, kwargs), args[0] if args else None), keep)

    return adapter(module, path, f"the ops on what {module}.{path} sets up are not recorded", wrap)


def group_of(handle: object) -> Any:
    """The group that a `workspace` adapter has seen for it."""
    group = _groups.get(_key(handle))
    return group and group()


def _key(handle: object) -> int:
    return handle if isinstance(handle, int) else id(handle)


def note_unknown_group(name: str) -> None:
    if not _native.in_custom_op():
        _native.note(f"calls of {name} are not in the trace, which did not see a torch group set up their workspace")


def unrecorded(module: str, *paths: str) -> list[Adapter]:
    """Entry points that only get a note, at their first call. A release may well lack some."""

    def of(path: str) -> Adapter:
        text = f"the job called {module}.{path}, whose traffic is not in the trace"

        def note(_args: Arguments, _kwargs: Keywords) -> None:
            if not _native.in_custom_op():
                _native.note(text)

        def install(patches: Patches, found: ModuleType, _recording: Recording) -> None:
            try:
                target = Target(patches, found, path)
            except AttributeError:
                return
            target.around(note, Feature(without), issues_ops=True)

        without = f"the trace does not say whether the job called {module}.{path}"
        return Adapter(module, without, install)

    return list(map(of, paths))


def shared_memory(module: str, path: str) -> Adapter:
    """A function that maps memory among ranks. A server's model that calls it has communication kernels of its own."""

    def wrap(target: Target, _feature: Feature, _recording: Recording) -> None:
        original = target.original

        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                _note_own_kernels(str(sys._getframe(1).f_globals.get("__name__")))
            return original(*args, **kwargs)

        target.replace(call)

    return adapter(module, path, f"the trace does not say whether a server's model called {path}", wrap)


def _note_own_kernels(caller: str) -> None:
    if caller.startswith(("vllm.", "sglang.")) and ".device_communicators." not in caller:
        _native.note(
            f"{caller} shares memory among ranks for kernels of its own, whose traffic may not be in the trace"
        )

"""Adapters for the dispatch and the combine of a mixture of experts, which are recorded as custom all-to-alls.

How many tokens go to each rank is on the device, where reading it would stop the host. So an op has only a total, which
follows from the shapes, and that is shared out evenly.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from commtrace import _native
from commtrace._custom import CustomWait
from commtrace._features import Feature
from commtrace._servers.adapter import (
    Adapter,
    Arguments,
    Entered,
    Keywords,
    Recording,
    Target,
    adapter,
    is_compiling,
    note_compiled,
)
from commtrace._servers.kernels import note_unknown_group

HANDLE = "_commtrace_handle"
"""The attribute of a library's event that holds the op for which it stands."""


class Exchange(NamedTuple):
    group: Any
    tokens: Any
    """The tensor of rows that it is given, or a pair of that and its scales."""
    experts: Any = None
    """The tensor of each token's experts. Without it, each row is sent once."""
    per_rank: bool = False
    """Whether a token goes only once to a rank that has several of its experts."""
    dtype: Any = None
    """In which they travel, if not their own."""
    stream: Callable[[], Any] | None = None
    """Gives the library's stream, if the op goes on there until the job waits for its event."""
    has_hook: bool = False
    """Whether the call only sends, and its result ends with a function that receives."""


def exchange(module: str, path: str, name: str, read: Callable[..., Exchange]) -> Adapter:
    def wrap(target: Target, _feature: Feature, recording: Recording) -> None:
        original, from_call = target.original, target.reader(read)

        @Feature(f"some calls of {name} are missing", "ops").contained
        def enter(args: Arguments, kwargs: Keywords) -> tuple[_native.CustomCall, int | None, bool] | None:
            group, tokens, experts, per_rank, dtype, stream, has_hook = from_call(args, kwargs)
            if not isinstance(group, dist.ProcessGroup):
                note_unknown_group(name)
                return None
            tokens = tokens[0] if isinstance(tokens, tuple) else tokens
            elements = tokens.numel()
            if experts is not None:
                rows, copies = experts.shape
                elements = rows * (min(copies, group.size()) if per_rank else copies) * tokens.shape[-1]
            on = stream().cuda_stream if stream and not has_hook else None
            is_async = bool(has_hook or stream)
            entered = recording.custom_ops.enter_even(
                name, "all_to_all", group, tokens, elements, dtype or tokens.dtype, is_async
            )
            return entered and (entered, on, has_hook)

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                note_compiled(name)
                return original(*args, **kwargs)
            if (found := enter(args, kwargs)) is None:
                return original(*args, **kwargs)
            entered, stream, has_hook = found
            try:
                result = original(*args, **kwargs)
            except BaseException:
                entered.leave(True)
                raise
            handle = entered.leave(False, stream)
            is_async = has_hook or stream is not None
            return (handle and is_async and _follow(result, handle, has_hook)) or result

        target.replace(call)

    return adapter(module, path, f"{name} is not recorded", wrap)


@Feature("the waits for a dispatch or a combine are not seen", "waits").contained
def _follow(result: Any, handle: _native.Handle, has_hook: bool) -> Any:
    """The result, with its hook or its event tied to the op."""
    if not has_hook:
        (event,) = (part for part in result if hasattr(part, "current_stream_wait"))
        setattr(event, HANDLE, handle)
        return result
    *parts, hook = result
    if hook is None:
        raise ValueError("the library returned no hook")
    parts.append(functools.partial(_receive, hook, handle))
    return result._make(parts) if hasattr(result, "_make") else tuple(parts)


def _receive(hook: Callable[..., Any], handle: _native.Handle, /, *args: Any, **kwargs: Any) -> Any:
    with CustomWait(handle, blocks=False):
        return hook(*args, **kwargs)


def event_wait(module: str, path: str) -> Adapter:
    """A method by which the current stream waits for the event that an `exchange` has returned."""

    def enter(args: Arguments, _kwargs: Keywords) -> Entered | None:
        handle = vars(args[0]).get(HANDLE)
        # One such method may call another, and an event that has been released holds nothing up.
        if handle is None or _native.in_custom_op() or args[0].event is None:
            return None
        return _native.enter_custom_wait(handle, False)

    def wrap(target: Target, feature: Feature, _recording: Recording) -> None:
        target.around(enter, Feature(feature.without, "waits"))

    return adapter(module, path, f"the waits in {module}.{path} are not seen", wrap)

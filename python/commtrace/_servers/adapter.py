"""What all adapters are made of.

An adapter names a function by its module and its path there. It reads a call through a function of its own, whose
parameters have the names of those that it needs. So a release may add, move or default others.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeVar

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import own
from commtrace._patches import Patches
from commtrace._torch.custom import CustomOps
from commtrace._torch.groups import Groups

T = TypeVar("T")
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Function = Callable[..., Any]

IMPORTERS = ("vllm", "sglang", "flashinfer")

is_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling


class Recording(Protocol):
    groups: Groups
    custom_ops: CustomOps


class Entered(Protocol):
    def leave(self, failed: bool, /) -> object: ...


@dataclass(frozen=True)
class Adapter:
    module: str
    without: str
    """What a trace lacks without it, as a clause."""
    install: Callable[[Patches, ModuleType, Recording], None]


class Target:
    """A function or a method of the library's, such as `Buffer.dispatch`."""

    def __init__(self, patches: Patches, module: ModuleType, path: str) -> None:
        owner, _, self._name = path.rpartition(".")
        self._patches, self._owner = patches, getattr(module, owner) if owner else module
        self.original: Function = getattr(self._owner, self._name)
        # A function cannot stand in for one of torch's ops, which compiled code calls by another name.
        if not inspect.isfunction(self.original):
            raise TypeError(f"{path} is a {type(self.original).__name__}")
        self.signature = inspect.signature(self.original)
        self._label = f"{module.__name__}.{path}"

    def replace(self, function: Function) -> None:
        self._patches.replace(self._owner, self._name, runs_job=True)(function)
        if inspect.ismodule(self._owner):
            # A recording may begin after the libraries have imported the function from each other.
            self._patches.follow_imports(IMPORTERS, self._name, self.original, function)

    def reader(self, read: Callable[..., T]) -> Callable[[Arguments, Keywords], T]:
        """Calls `read` with those of a call's arguments that it names. One with a default may be unknown there."""
        known = self.signature.parameters
        order = [name for name, it in known.items() if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        wanted = []
        for name, parameter in inspect.signature(read).parameters.items():
            if name not in known and parameter.default is parameter.empty:
                raise TypeError(f"{self._label} has no parameter {name}")
            place = order.index(name) if name in order else _NO_PLACE
            wanted.append((place, name, known.get(name, parameter).default))
        count = len(wanted)
        are_first = [place for place, _, _ in wanted] == list(range(count))

        def from_call(args: Arguments, kwargs: Keywords) -> T:
            given = len(args)
            if are_first and given >= count:
                return read(*args[:count])
            return read(*[args[at] if at < given else kwargs.get(name, default) for at, name, default in wanted])

        return from_call

    def around(
        self,
        enter: Callable[[Arguments, Keywords], Entered | None],
        feature: Feature,
        *,
        issues_ops: bool = False,
    ) -> None:
        """Keep the function's calls within what `enter` gives. An error there loses `feature`, and no more."""
        original, label = self.original, self._label

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                if issues_ops:
                    note_compiled(label)
                return original(*args, **kwargs)
            try:
                entered = enter(args, kwargs)
            except own(Exception) as error:
                entered = None
                feature.lose(error)
            if entered is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                entered.leave(True)
                raise
            entered.leave(False)
            return result

        self.replace(call)

    def watch(
        self,
        feature: Feature,
        before: Callable[[Arguments, Keywords], T],
        after: Callable[[T, Any], object] | None = None,
    ) -> None:
        """Call `before` ahead of each call, and `after` with what that gave and the result, unless the call raises."""
        original = self.original
        first, last = feature.contained(before), after and feature.contained(after)

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            seen = first(args, kwargs)
            result = original(*args, **kwargs)
            if last and seen is not None:
                last(seen, result)
            return result

        self.replace(call)


_NO_PLACE = 1 << 30


def adapter(module: str, path: str, without: str, wrap: Callable[[Target, Feature, Recording], None]) -> Adapter:
    """One that wraps a single function."""
    return Adapter(
        module, without, lambda patches, it, recording: wrap(Target(patches, it, path), Feature(without), recording)
    )


def note_compiled(label: str) -> None:
    _native.note(f"torch.compile traced {label}, so its calls in compiled graphs are not in the trace")


# Dynamo then runs it while it traces, and leaves it out of the graph. The public way to say so imports all of Dynamo.
vars(note_compiled)["_dynamo_marked_constant"] = True

"""Replaces functions and methods in a way that can be undone."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from commtrace._features import Feature
from commtrace._guard import own

F = TypeVar("F", bound=Callable[..., Any])


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def of(self, feature: Feature) -> Iterator["Patches"]:
        """Patches that work only together. An error in the block undoes them, loses `feature` and goes no further."""
        part = Patches()
        try:
            yield part
        except own(Exception) as error:
            part.undo()
            feature.lose(error)
        finally:
            self.on_undo(part.undo)

    def replace(self, owner: object, name: str | None = None, *, runs_job: bool = False) -> Callable[[F], F]:
        """Put the decorated function in place of `owner`'s attribute of the same name, which may be inherited.

        A replacement for one of torch's takes `*args` and `**kwargs`, and passes them on and the result back as they
        are. Whatever looks into them is `Feature.contained`. So a new signature cannot break the job's call.

        A replacement for a virtual method of torch's must call the original itself, with `self` as its first
        parameter. That is how pybind11 tells such a call from one that it should send to Python again.
        """

        def decorate(function: F) -> F:
            attribute = name or function.__name__
            original = _target(owner, attribute)
            function.__code__ = function.__code__.replace(co_name=attribute)
            functools.update_wrapper(function, getattr(owner, attribute))
            hide_from_compiler(function, runs_job=runs_job)
            self._set(owner, attribute, function)
            # The callers of a function that has moved to another module have most likely moved with it.
            home = sys.modules.get(original.__module__) if inspect.isfunction(original) else None
            if inspect.ismodule(owner) and home and vars(home).get(attribute) is original:
                self._set(home, attribute, function)
            return function

        return decorate

    def follow_imports(self, packages: tuple[str, ...], name: str, original: object, function: object) -> None:
        """Put a replacement also where the modules of `packages` have imported the original by now."""
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(packages) and getattr(module, "__dict__", {}).get(name) is original:
                self._set(module, name, function)

    def _set(self, owner: object, attribute: str, function: object) -> None:
        previous = vars(owner).get(attribute)
        setattr(owner, attribute, function)

        def undo() -> None:
            # Someone else's patch on top of this one still calls it, and it does nothing when not recording.
            if vars(owner).get(attribute) is not function:
                return
            if previous is None:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, previous)

        self.on_undo(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def undo(self) -> None:
        self._undo.close()


def _target(owner: Any, attribute: str) -> Any:
    """The attribute, if a plain function can stand in for it."""
    found = inspect.getattr_static(owner, attribute)
    takes_self = hasattr(type(found), "__get__") and not isinstance(found, staticmethod)
    if not callable(found) or inspect.isclass(found) or (inspect.isclass(owner) and not takes_self):
        raise TypeError(f"{owner.__name__}.{attribute} is a {type(found).__name__}")
    return found


def hide_from_compiler(function: F, *, runs_job: bool = False) -> F:
    """Keep torch.compile from compiling `function` and, unless it runs the job's code, what it calls."""
    # The public way imports all of Dynamo, which takes seconds.
    core = getattr(sys.modules.get("torch"), "_C", None)
    if (frames := getattr(getattr(core, "_dynamo", None), "eval_frame", None)) is not None:
        _skip_frames(frames, function, runs_job)
    return function


@Feature("torch.compile may trace the recorder's own functions, and break a graph there").contained
def _skip_frames(frames: Any, function: Callable[..., Any], runs_job: bool) -> None:
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, default if runs_job else skip))

"""Replaces functions and methods in a way that can be undone."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def replace(self, owner: object, name: str | None = None, *, runs_job: bool = False) -> Callable[[F], F]:
        """Put the decorated function in place of `owner`'s attribute of the same name.

        A replacement for a virtual method of torch's must call the original itself, with `self` as its first
        parameter. That is how pybind11 tells such a call from one that it should send to Python again.
        """

        def decorate(function: F) -> F:
            attribute = name or function.__name__
            original = vars(owner)[attribute]
            function.__code__ = function.__code__.replace(co_name=attribute)
            functools.update_wrapper(function, getattr(owner, attribute))
            setattr(owner, attribute, hide_from_compiler(function, runs_job=runs_job))

            def undo() -> None:
                # Someone else's patch on top of this one still calls it, and it does nothing when not recording.
                if vars(owner).get(attribute) is function:
                    setattr(owner, attribute, original)

            self.on_undo(undo)
            return function

        return decorate

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def undo(self) -> None:
        self._undo.close()


def hide_from_compiler(function: F, *, runs_job: bool = False) -> F:
    """Keep torch.compile from compiling `function` and, unless it runs the job's code, what it calls."""
    # The public way imports all of Dynamo, which takes seconds.
    core = getattr(sys.modules.get("torch"), "_C", None)
    frames = getattr(getattr(core, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, default if runs_job else skip)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function

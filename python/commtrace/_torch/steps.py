"""Marks a step when an optimizer has stepped: once an iteration, however many optimizers the job has."""

import sys
import weakref
from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import weak_key
from commtrace._patches import Patches, hide_from_compiler

STEPS = Feature("optimizers mark no steps; call commtrace.step()")


class _Pace:
    """One optimizer sets the pace: the first to step, until another steps twice without it."""

    def __init__(self) -> None:
        self._leader: int | None = None
        self._since_leader: dict[weakref.ref[Any], None] = {}

    def ends_step(self, optimizer: Any) -> bool:
        if self._leader in (None, id(optimizer)) or weakref.ref(optimizer) in self._since_leader:
            self._leader = id(optimizer)
            self._since_leader.clear()
            return True
        self._since_leader[weak_key(self._since_leader, optimizer)] = None
        return False


def install(patches: Patches) -> None:
    pace = _Pace()

    @hide_from_compiler
    def stepped(optimizer: Any, *_args: object, **_kwargs: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and not _inside_another_step() and pace.ends_step(optimizer):
            _native.step(True)

    with patches.of(STEPS) as part:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        part.on_undo(register_optimizer_step_post_hook(stepped).remove)


def _inside_another_step() -> bool:
    """Whether the function of torch's that runs the hooks is on the stack twice."""
    runner = sys._getframe(2)
    frame = runner.f_back
    while frame is not None and frame.f_code is not runner.f_code:
        frame = frame.f_back
    return frame is not None

"""Tells the recorder when an optimizer or DeepSpeed's engine has stepped. It decides which of those end steps."""

import itertools
import sys
import threading
import time
import weakref
from types import FrameType
from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import weak_key
from commtrace._imports import when_imported
from commtrace._patches import Patches, hide_from_compiler

STEPS = Feature("optimizers mark no steps; call commtrace.step()")
ENGINE_STEPS = Feature("DeepSpeed's engine marks no steps, and its optimizer does instead")
DEEPSPEED = "deepspeed.runtime.engine"


class _Stepping(threading.local):
    began_ns = 0
    in_engine = False


_stepping = _Stepping()
_ids: dict[weakref.ref[Any], int] = {}


def install(patches: Patches) -> None:
    @hide_from_compiler
    def begins(*_args: object, **_kwargs: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and _is_outermost(sys._getframe(1)):
            _stepping.began_ns = time.monotonic_ns()

    @hide_from_compiler
    def stepped(optimizer: Any, *_args: object, **_kwargs: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and _is_outermost(sys._getframe(1)):
            _native.stepped(True, id_of(optimizer) or 0, time.monotonic_ns() - _stepping.began_ns)

    with patches.of(STEPS) as part:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        part.on_undo(register_optimizer_step_pre_hook(begins).remove)
        part.on_undo(register_optimizer_step_post_hook(stepped).remove)
    patches.on_undo(when_imported({DEEPSPEED: lambda: _hook_deepspeed(patches)}).cancel)


def _hook_deepspeed(patches: Patches) -> None:
    with patches.of(ENGINE_STEPS) as part:
        engine = sys.modules[DEEPSPEED].DeepSpeedEngine
        take_step = engine._take_model_step

        # Both the plain and the pipeline engine call it at a boundary of gradient accumulation, and only there.
        @part.replace(engine, runs_job=True)
        def _take_model_step(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                _stepping.in_engine = True
                result = take_step(self, *args, **kwargs)
            finally:
                _stepping.in_engine = False
            _native.stepped(False, id_of(self) or 0, 0)
            return result


@Feature("optimizers are not told apart, so one round of a job with several may be several steps").contained
def id_of(stepper: object) -> int:
    """The lowest number that no other living one has, which an optimizer that is made anew each step keeps."""
    if (number := _ids.get(weakref.ref(stepper))) is None:
        taken = set(_ids.values())
        number = _ids[weak_key(_ids, stepper)] = next(it for it in itertools.count() if it not in taken)
    return number


def _is_outermost(runner: FrameType) -> bool:
    return not _stepping.in_engine and not is_nested(runner)


def is_nested(runner: FrameType) -> bool:
    """Whether the step, whose hooks `runner` runs, is part of another optimizer's."""
    frame = runner.f_back
    while frame is not None and frame.f_code is not runner.f_code:
        frame = frame.f_back
    return frame is not None

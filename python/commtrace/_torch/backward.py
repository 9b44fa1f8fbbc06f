"""Sees backward passes begin and end. The Rust side brackets DDP's wait in each."""

import inspect
from types import CodeType, FrameType
from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._patches import Patches

PASSES = Feature("DDP's waits are not seen, and an op in a backward pass may have no call site", "waits")

_engine_code: CodeType | None = None


def install(patches: Patches) -> None:
    global _engine_code
    with patches.of(PASSES) as part:
        _engine_code = inspect.unwrap(torch.autograd.graph._engine_run_backward).__code__
        _native.use_autograd_engine(torch.autograd.Variable._execution_engine.queue_callback, PASSES.lose)
        for module in (torch.autograd.graph, torch.autograd):
            _patch(part, module)


def _patch(patches: Patches, module: Any) -> None:
    run = module._engine_run_backward

    @patches.replace(module, runs_job=True)
    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        failed = True
        try:
            _native.enter_backward()
            result, failed = run(*args, **kwargs), False
        finally:
            _native.leave_backward(failed)
        return result


def is_engine_frame(frame: FrameType | None) -> bool:
    """Whether what `frame` calls is called by the autograd engine, with no Python in between."""
    return frame is None or frame.f_code is _engine_code

"""Backward passes, and the wait for DDP's buckets with which one ends.

DDP waits for its futures in a callback that it queues with the autograd engine after its last bucket. A callback that
is queued at the first bucket runs before that one, and a callback queued from there runs after it.
"""

import inspect
from types import CodeType, FrameType
from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._patches import Patches, hide_from_compiler

PASSES = Feature("DDP's waits are not seen, and an op in a backward pass may have no call site", "waits")

_engine_code: CodeType | None = None


def install(patches: Patches) -> None:
    global _engine_code
    with patches.of(PASSES) as part:
        _engine_code = inspect.unwrap(torch.autograd.graph._engine_run_backward).__code__
        for module in (torch.autograd.graph, torch.autograd):
            _patch(part, module)


def _patch(patches: Patches, module: Any) -> None:
    run = module._engine_run_backward

    @patches.replace(module, runs_job=True)
    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        _native.enter_backward()
        failed = True
        try:
            result, failed = run(*args, **kwargs), False
        finally:
            _native.leave_backward(failed)
        return result


def is_engine_frame(frame: FrameType | None) -> bool:
    """Whether what `frame` calls is called by the autograd engine, with no Python in between."""
    return frame is None or frame.f_code is _engine_code


def bracket_futures() -> None:
    _queue(_before_ddp)


@hide_from_compiler
def _before_ddp() -> None:
    if _native.enter_bracket():
        _queue(_native.leave_bracket)


def _queue(callback: Any) -> None:
    try:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    except RuntimeError:  # the engine is not running after all
        pass
    except Exception as error:
        PASSES.lose(error)

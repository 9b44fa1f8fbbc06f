"""Backward passes, and the wait for DDP's buckets with which one ends.

DDP waits for its futures in a callback that it queues with the autograd engine after its last bucket. A callback that
is queued at the first bucket runs before that one, and a callback queued from there runs after it.
"""

from types import FrameType
from typing import Any

import torch
from torch.autograd import graph

from commtrace import _native
from commtrace._patches import Patches, hide_from_compiler

_ENGINE_CODE = graph._engine_run_backward.__code__


def install(patches: Patches) -> None:
    for module in (graph, torch.autograd):
        _patch(patches, module)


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
    return frame is None or frame.f_code is _ENGINE_CODE


def bracket_futures() -> None:
    _queue(_before_ddp)


@hide_from_compiler
def _before_ddp() -> None:
    if _native.enter_bracket():
        _queue(_native.leave_bracket)


def _queue(callback: Any) -> None:
    try:  # noqa: SIM105 - `suppress` would add three calls to the job's backward pass
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    except RuntimeError:  # the engine is not running after all
        pass

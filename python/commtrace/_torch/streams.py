"""Sees a stream's wait for an event before it is made, which tells the stream's compute from its standing still."""

from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._patches import Patches

STREAM_WAITS = Feature("the compute before a stream's wait is known only where the wait held nothing up")


def install(patches: Patches) -> None:
    with patches.of(STREAM_WAITS) as part:
        original = torch.cuda.Stream.wait_event

        @part.replace(torch.cuda.Stream)
        def wait_event(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not _native.times_device():
                return original(self, *args, **kwargs)
            _enter(self)
            try:
                return original(self, *args, **kwargs)
            finally:
                _native.leave_stream_wait()


@STREAM_WAITS.contained
def _enter(stream: Any) -> None:
    _native.enter_stream_wait(stream.cuda_stream)

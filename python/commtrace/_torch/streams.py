"""Sees a stream's wait for an event before it is made, which tells the stream's compute from its standing still."""

from typing import Any

import torch

from commtrace import _native
from commtrace._patches import Patches


def install(patches: Patches) -> None:
    original = torch.cuda.Stream.wait_event

    @patches.replace(torch.cuda.Stream)
    def wait_event(self: Any, event: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(self, event)
        _native.enter_stream_wait(self.cuda_stream)
        try:
            return original(self, event)
        finally:
            _native.leave_stream_wait()

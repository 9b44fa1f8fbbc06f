"""A rank on a library whose waits block the host. Its queues are the engine's threads."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import torch

from commtrace._replay.brief import Brief
from commtrace._replay.hardware import Hardware
from commtrace._replay.kernels import Kernel
from commtrace._replay.rank import Rank


class HostRank(Rank):
    def __init__(self, brief: Brief, hardware: Hardware, kernels: Mapping[str, Kernel]) -> None:
        super().__init__(brief, hardware, kernels)
        self._started: list[deque[list[Any]]] = [deque() for _ in brief["priorities"]]
        self._has_streams = hardware.device.type != "cpu"

    def bind(self) -> None:
        super().bind()
        if self._has_streams:
            torch.accelerator.set_stream(torch.Stream(self.hardware.device))

    def meet(self, *pairs: int) -> None:
        """Wait for the partners of some ops, each given as its meeting and how many ranks that has."""
        seats = Counter(zip(pairs[::2], pairs[1::2], strict=True))
        # A message to the rank itself has both its seats here.
        if sizes := {f"op{meeting}": size for (meeting, size), own in seats.items() if own < size}:
            self.meeting.meet(sizes)

    def start(self, form: int) -> None:
        prepared = self.prepared_calls[form]
        group = self.groups[prepared.comm]
        for step in prepared.before:
            step()
        self._started[prepared.queue].append([call(group) for call in (*prepared.calls, *prepared.kernels)])

    def finish(self, form: int) -> None:
        """Wait for the oldest launch that was started on the form's queue, which is one of this form."""
        prepared = self.prepared_calls[form]
        for work in self._started[prepared.queue].popleft():
            work.wait()
        for step in prepared.after:
            step()
        self._settle()

    def check(self, queue: int, *span: int) -> None:
        super().check(queue, *span)
        self._settle()

    def _settle(self) -> None:
        if self._has_streams:
            torch.accelerator.current_stream().record_event().synchronize()

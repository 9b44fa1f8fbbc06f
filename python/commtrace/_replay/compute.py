"""Stands in for the job's kernels. torch has none that watches a clock, so this one counts, at a measured rate."""

from collections.abc import Callable
from typing import Any

import torch

from commtrace._replay.hardware import Hardware

# How long the rate is measured for: long beside a launch, and short beside a time slice of a shared device.
SAMPLE_NS = 300_000
SAMPLES = 5
# The elements that one kernel works on, where a device has no kernel that only spins.
SCRATCH = 1 << 24


class Computer:
    def __init__(self, hardware: Hardware, stream: Any) -> None:
        self._device, self._stream = hardware.device, stream
        self._work: Callable[[int], object] = getattr(hardware.module, "_sleep", self._churn)
        self.notes = []
        torch.accelerator.set_stream(stream)
        if self._work == self._churn:
            self._scratch = torch.zeros(SCRATCH, device=self._device)
            self.notes.append(f"on {self._device.type}, gaps are kernels that compete with the library for memory")
        units = 1 << 16
        while (took_ns := self._time(units)) < SAMPLE_NS and units < 1 << 40:
            units *= 2
        self._overhead_ns = min(self._time(1), took_ns / 2)
        self._units_per_ns = units / max(took_ns - self._overhead_ns, 1)

    def spend(self, ns: int) -> None:
        """Keep the current stream busy."""
        self._work(max(1, round((ns - self._overhead_ns) * self._units_per_ns)))

    def _churn(self, elements: int) -> None:
        for done in range(0, elements, SCRATCH):
            self._scratch[: elements - done].cos_()

    def _time(self, units: int) -> float:
        """The ns that some work takes on a stream that is busy already, when nothing disturbs it."""
        samples = []
        for _ in range(SAMPLES):
            start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
            self._work(max(units, 1 << 17))
            start.record(self._stream)
            self._work(units)
            end.record(self._stream)
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1e6)
        return float(sorted(samples)[1])

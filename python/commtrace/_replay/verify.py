"""The two primitives of `--verify`: fill a span of the pool from a repeating table, and compare a span with one.

They run on the current stream, and never make the host wait. The engine says which spans, and which tables.
"""

from collections.abc import Iterator
from typing import Any

import torch

Tensor = Any

# By an element's size. Elements are compared as the numbers that their bits are.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CLEAN = torch.iinfo(torch.int64).max
# How many repeats of a table are compared at once, which bounds the memory that a check takes.
ROWS = 4096


class Verifier:
    def __init__(self, pool: Tensor, tables: str, period: int, queues: int) -> None:
        self._pool, self._period = pool, period
        self._tables = _decode(tables).to(pool.device)
        self._verdicts = torch.full((queues + 1,), CLEAN, device=pool.device)
        self._warm_up()

    def replace(self, tables: str) -> None:
        """Take on other tables of the same layout. No stream may be reading them. Returns when they are there."""
        self._tables.copy_(_decode(tables))

    def fill(self, offset: int, count: int, size: int, table: int, phase: int) -> None:
        for _, data, pattern in self._blocks(self._pool, offset, count, size, table, phase):
            data.copy_(pattern)

    def check(
        self, queue: int, offset: int, count: int, size: int, table: int, phase: int, tolerance: int, label: int
    ) -> None:
        """`label` stands for the span's first byte. Each queue keeps the least label of any wrong element."""
        for start, data, pattern in self._blocks(self._pool, offset, count, size, table, phase):
            self._compare(queue, data, pattern, tolerance, label + start * size)

    def verdict(self) -> int | None:
        least = min(self._verdicts[:-1].tolist(), default=CLEAN)
        return None if least == CLEAN else int(least)

    def _compare(self, queue: int, data: Tensor, pattern: Tensor, tolerance: int, label: int) -> None:
        wrong = (data < pattern - tolerance) | (data > pattern + tolerance) if tolerance else data != pattern
        is_wrong, first = wrong.view(-1).view(torch.uint8).max(dim=0)
        verdict = self._verdicts[queue]
        torch.minimum(verdict, (first * data.element_size() + label).masked_fill_(is_wrong == 0, CLEAN), out=verdict)

    def _blocks(
        self, memory: Tensor, offset: int, count: int, size: int, table: int, phase: int
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Parts of a span: the index of the first element, the data, and the pattern that broadcasts over it."""
        data = memory.narrow(0, offset, count * size).view(BITS[size])
        pattern = self._tables.narrow(0, table, self._period * size).view(BITS[size])
        head = min(count, self._period - phase)
        yield 0, data[:head], pattern[phase : phase + head]
        tail = count - (count - head) % self._period
        for start in range(head, tail, ROWS * self._period):
            yield start, data[start : min(tail, start + ROWS * self._period)].view(-1, self._period), pattern
        if tail < count:
            yield tail, data[tail:], pattern[: count - tail]

    def _warm_up(self) -> None:
        """Loading a kernel waits for the whole device, where later an op may be waiting for this host."""
        if self._pool.device.type == "cpu":
            return
        count = 4 * self._period
        scratch = self._pool.new_zeros(8 * count)
        for size in BITS:
            for phase in (0, 1):
                for _, data, pattern in self._blocks(scratch, 0, count, size, 0, phase):
                    data.copy_(pattern)
                    for tolerance in (0, 1):
                        self._compare(-1, data, pattern, tolerance, 0)


def _decode(tables: str) -> Tensor:
    return torch.frombuffer(bytearray.fromhex(tables), dtype=torch.uint8)

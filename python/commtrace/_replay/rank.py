"""What the engine asks of every rank. A method takes and returns whole numbers, or else JSON."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from commtrace._replay.brief import Brief, Form, RoundInputs
from commtrace._replay.groups import Groups, ProcessGroup
from commtrace._replay.hardware import Hardware
from commtrace._replay.kernels import Kernel
from commtrace._replay.ops import CallBuilder, PreparedCall
from commtrace._replay.verify import Verifier


class Rank:
    has_graphs = False

    def __init__(self, brief: Brief, hardware: Hardware, kernels: Mapping[str, Kernel]) -> None:
        self.hardware = hardware
        self.comms = {comm["id"]: comm for comm in brief["comms"]}
        self.groups: dict[int, ProcessGroup] = {}
        """By communicator, once it is created."""
        self.meeting = Groups(brief, hardware)
        pool = _allocate(brief["pool_bytes"], hardware)
        self._builder = CallBuilder(hardware, pool, brief["premul_factor"], kernels)
        self.prepared_calls = [self._prepare(form) for form in brief["forms"]]
        self.notes = self._builder.notes
        if tables := brief["tables"]:
            self._verifier = Verifier(pool, tables, brief["period"], len(brief["priorities"]))
        hardware.synchronize()

    def describe(self, _: str) -> str:
        own = {"has_graphs": self.has_graphs, "port": self.meeting.port, "notes": sorted(self.notes)}
        return json.dumps(self.hardware.describe() | own)

    def bind(self) -> None:
        """Comes first on each of the engine's threads."""
        self.hardware.bind()

    def join(self, port: str) -> str:
        self.meeting.join(json.loads(port))
        return "null"

    def connect(self, comm: int) -> None:
        """Returns when all its ranks have come."""
        self.groups[comm] = self.meeting.create(self.comms[comm])

    def join_split(self, split: int, size: int) -> None:
        """Returns when all the parent's ranks have come. Each group that comes of it is then created on its own."""
        self.meeting.meet({f"split{split}": size})

    def set_inputs(self, text: str) -> str:
        """Take on a soak's next round."""
        inputs: RoundInputs = json.loads(text)
        self._verifier.replace(inputs["tables"])
        for number, form in inputs["forms"]:
            self.prepared_calls[number] = self._prepare(form)
        return "null"

    def used_memory(self) -> int | None:
        memory = self.hardware.memory()
        return memory[1] if memory else None

    def enter(self, queue: int) -> None:
        """Send this thread's next work to a queue."""

    def fill(self, queue: int, *span: int) -> None:
        self.enter(queue)
        self._verifier.fill(*span)

    def check(self, queue: int, *span: int) -> None:
        self.enter(queue)
        self._verifier.check(queue, *span)

    def verdict(self) -> int | None:
        return self._verifier.verdict()

    def abort(self) -> None:
        """End whatever runs on the device. The process exits afterwards."""

    def _prepare(self, form: Form) -> PreparedCall:
        return self._builder.prepare(form, self.comms[form["comm"]])


def _allocate(size: int, hardware: Hardware) -> Any:
    """The host hands out memory that it does not have, so there the size is checked first."""
    memory = hardware.memory()
    free = memory[0] if memory else None
    if hardware.device.type == "cpu":
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if free is not None and size > free:
        need = f"the replay needs {-(-size >> 20)} MiB on {hardware.device} for this rank's buffers"
        raise RuntimeError(f"{need}, and there are {free >> 20} MiB; pass --scale-sizes")
    return torch.zeros(size, dtype=torch.uint8, device=hardware.device)

"""A rank on a library that works on its device's streams. Each queue is a stream, and each mark an event."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch._C._distributed_c10d import ErrorType

from commtrace._replay.brief import Brief
from commtrace._replay.compute import Computer
from commtrace._replay.hardware import Hardware
from commtrace._replay.kernels import Kernel
from commtrace._replay.rank import Rank

# In any other mode, the thread that reads completions would break a capture.
RELAXED = {"capture_error_mode": "relaxed"}


class StreamRank(Rank):
    def __init__(self, brief: Brief, hardware: Hardware, kernels: Mapping[str, Kernel]) -> None:
        super().__init__(brief, hardware, kernels)
        device = hardware.device
        self._streams = [torch.Stream(device, priority=-1 if it < 0 else 0) for it in brief["priorities"]]
        self._side_stream = torch.Stream(device)
        self._streams.append(self._side_stream)  # its ring follows the drift of the device's clock
        self._marks = [torch.Event(device) for _ in range(brief["marks"])]
        self._rings: dict[int, list[Any]] = {}
        self._scratch = torch.zeros(1, device=device)
        self._coalescing: set[int] = set()
        self._error_getters: dict[int, Callable[[], object]] = {}
        self._graphs: list[Any] = []
        self._capturing: dict[int, Any] = {}
        self._new_graph = _graph_maker(hardware)
        self.has_graphs = self._new_graph is not None
        if brief["computes"]:
            self._computer = Computer(hardware, self._side_stream)
            self.notes.update(self._computer.notes)
        hardware.synchronize()

    def enter(self, queue: int) -> None:
        torch.accelerator.set_stream(self._streams[queue])

    def connect(self, comm: int) -> None:
        super().connect(comm)
        group, own = self.groups[comm], self.comms[comm]
        library = group._get_backend(self.hardware.device)
        if getattr(library, "supports_coalescing", False):
            self._coalescing.add(comm)
        with contextlib.suppress(AttributeError, RuntimeError):  # not every library can be asked
            library.get_error()
            self._error_getters[comm] = library.get_error
        torch.accelerator.set_stream(self._side_stream)
        calls = []
        if not getattr(library, "supports_splitting", False):
            # torch creates such a library's communicator only at its first use.
            calls.append(lambda group: group.allreduce([self._scratch]))
        if own["is_channel"] and own["size"] == 2:
            # gloo connects its ranks when it creates a group.
            other = 1 - own["position"]
            calls.append(lambda group: (group.send if other else group.recv)([self._scratch], other, 0))
        for call in calls:
            self._run(comm, [call], coalesces=own["is_channel"] and call is calls[-1])
            self._side_stream.record_event().synchronize()

    def launch(self, form: int) -> None:
        prepared = self.prepared_calls[form]
        self.enter(prepared.queue)
        for step in prepared.before:
            step()
        if prepared.calls:
            self._run(prepared.comm, prepared.calls, prepared.coalesces)
        if prepared.kernels:
            self._run(prepared.comm, prepared.kernels, coalesces=False)
        for step in prepared.after:
            step()

    def _run(self, comm: int, calls: list[Callable[[Any], Any]], coalesces: bool) -> None:
        """Make some calls, and have the current stream wait for them."""
        group = self.groups[comm]
        if coalesces and comm in self._coalescing:
            group._start_coalescing(self.hardware.device)
            for call in calls:
                call(group)
            works = [group._end_coalescing(self.hardware.device)]
        else:
            works = [call(group) for call in calls]
        for work in works:
            if work is not None:
                work.wait()

    def mark(self, mark: int, queue: int) -> None:
        self._marks[mark].record(self._streams[queue])

    def hold(self, mark: int, queue: int) -> None:
        self._marks[mark].wait(self._streams[queue])

    def block(self, mark: int) -> None:
        self._marks[mark].synchronize()

    def drain(self) -> None:
        for stream in self._streams:
            stream.record_event().synchronize()  # a stream's own sync would keep the GIL

    def compute(self, queue: int, ns: int) -> None:
        self.enter(queue)
        self._computer.spend(ns)

    def make_ring(self, queue: int, length: int) -> None:
        """Make the events that time a queue. Returns as soon as the first of them has happened."""
        ring = self._rings[queue] = [torch.Event(self.hardware.device, enable_timing=True) for _ in range(length)]
        for event in reversed(ring):  # an event is set up at its first use
            event.record(self._streams[queue])
        ring[0].synchronize()
        ring[0].record(self._streams[queue])
        ring[0].synchronize()

    def tick(self, queue: int, place: int) -> None:
        self._rings[queue][place].record(self._streams[queue])

    def ns_between(self, queue: int, earlier: int, later: int) -> int | None:
        ring = self._rings[queue]
        return max(0, round(ring[earlier].elapsed_time(ring[later]) * 1e6)) if ring[later].query() else None

    def failed_comm(self) -> int | None:
        """A communicator on which the library's own threads have met an error, such as a lost connection."""
        return next((comm for comm, get in list(self._error_getters.items()) if get() != ErrorType.SUCCESS), None)

    def begin_capture(self, queue: int) -> None:
        assert self._new_graph
        self.enter(queue)
        graph = self._capturing[queue] = self._new_graph()
        graph.capture_begin(**_relaxed(graph.capture_begin))

    def end_capture(self, queue: int) -> int:
        """Returns the graph's number."""
        self.enter(queue)
        graph = self._capturing.pop(queue)
        graph.capture_end()
        self._graphs.append(graph)
        return self._graphs.index(graph)

    def launch_graph(self, number: int, queue: int) -> None:
        self.enter(queue)
        self._graphs[number].replay()

    def abort(self) -> None:
        # All at once: an abort waits for the device, where another communicator's kernel may be spinning. And a
        # library keeps a communicator for as long as a graph uses it.
        steps = [graph.reset for graph in self._graphs] + [group.abort for group in list(self.groups.values())]
        threads = [threading.Thread(target=_quietly, args=(step,)) for step in steps]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def _graph_maker(hardware: Hardware) -> Callable[[], Any] | None:
    """torch's neutral class of graph if it serves this device, and else the one in the device's module."""
    neutral = getattr(torch.accelerator, "Graph", None)
    if neutral:
        with contextlib.suppress(RuntimeError):
            neutral(**RELAXED)
            return partial(neutral, **RELAXED)
    return getattr(hardware.module, f"{hardware.device.type.upper()}Graph", None)


def _relaxed(function: Callable[..., object]) -> dict[str, str]:
    return RELAXED if RELAXED.keys() <= inspect.signature(function).parameters.keys() else {}


def _quietly(step: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):
        step()

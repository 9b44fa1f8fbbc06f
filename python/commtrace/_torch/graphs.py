"""Sees CUDA graphs being captured and launched."""

import weakref
from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import weak_key
from commtrace._patches import Patches

GRAPHS = Feature("the launches of CUDA graphs are not seen", "launches")


def install(patches: Patches) -> None:
    with patches.of(GRAPHS) as part:
        _patch(part)


def _patch(patches: Patches) -> None:
    graph_type = torch.cuda.CUDAGraph
    begin, end, launch = graph_type.capture_begin, graph_type.capture_end, graph_type.replay
    # Each graph's id and device, or None for one that does not communicate.
    graphs: dict[weakref.ref[Any], tuple[int, int] | None] = {}

    @patches.replace(graph_type)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = begin(self, *args, **kwargs)
        device = torch.cuda.current_device()
        graph = _native.begin_capture(device)
        graphs[weak_key(graphs, self)] = None if graph is None else (graph, device)
        return result

    @patches.replace(graph_type)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (known := graphs.get(weakref.ref(self))) and not _native.end_capture(known[0]):
            graphs[weak_key(graphs, self)] = None
        return end(self, *args, **kwargs)

    @patches.replace(graph_type)
    def replay(self: Any, *args: Any, **kwargs: Any) -> Any:
        if weakref.ref(self) not in graphs:
            graphs[weak_key(graphs, self)] = None
            _native.note("a graph was captured before the recording began, so any ops in it are missing")
        if known := graphs[weakref.ref(self)]:
            with _native.enter_launch(*known):
                return launch(self, *args, **kwargs)
        return launch(self, *args, **kwargs)

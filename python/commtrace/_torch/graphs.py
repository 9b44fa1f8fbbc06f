"""Sees torch's CUDA graphs being captured and launched."""

import weakref
from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import weak_key
from commtrace._patches import Patches
from commtrace._torch import bound_graphs

GRAPHS = Feature("the launches of CUDA graphs are not seen", "launches")
TWINS = Feature("the ops inside CUDA graphs have no times")

# Each graph, or None for one that does not communicate.
Graphs = dict[weakref.ref[Any], "_native.Graph | None"]


def install(patches: Patches) -> None:
    graphs: Graphs = {}
    patches.on_undo(graphs.clear)
    handle_of = None
    with patches.of(TWINS) as part:
        handle_of = _guard_twins(part, graphs)
    with patches.of(GRAPHS) as part:
        _patch(part, graphs, handle_of)
    bound_graphs.install(patches)


def _guard_twins(patches: Patches, graphs: Graphs) -> Any:
    """Retires a twin with its graph, and when the job takes a handle by which it can change that."""
    graph_type = torch.cuda.CUDAGraph
    handle_of = graph_type.raw_cuda_graph_exec

    def guard(name: str) -> None:
        original = getattr(graph_type, name)

        @patches.replace(graph_type, name)
        def retire_twin(self: Any, *args: Any, **kwargs: Any) -> Any:
            if graph := graphs.get(weakref.ref(self)):
                graph.retire_twin()
            return original(self, *args, **kwargs)

    for name in ("raw_cuda_graph", "raw_cuda_graph_exec", "reset"):
        guard(name)
    return handle_of


def _patch(patches: Patches, graphs: Graphs, handle_of: Any) -> None:
    graph_type = torch.cuda.CUDAGraph
    # The job's own hooks on a launch run outside the base's method, and so never meet a twin.
    launcher = next(it for it in reversed(graph_type.__mro__) if "replay" in vars(it) or it is graph_type)
    begin, end, launch = graph_type.capture_begin, graph_type.capture_end, launcher.replay
    unlaunched: weakref.WeakSet[Any] = weakref.WeakSet()

    @patches.replace(graph_type)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = begin(self, *args, **kwargs)
        graphs[weak_key(graphs, self)] = _native.Graph.begin(torch.cuda.current_device())
        unlaunched.add(self)
        return result

    @patches.replace(graph_type)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (graph := graphs.get(weakref.ref(self))) and not graph.end():
            graphs[weak_key(graphs, self)] = None
        return end(self, *args, **kwargs)

    @patches.replace(launcher)
    def replay(self: Any, *args: Any, **kwargs: Any) -> Any:
        if weakref.ref(self) not in graphs:
            graphs[weak_key(graphs, self)] = None
            _native.note("a graph was captured before the recording began, so any ops in it are missing")
        if not (graph := graphs[weakref.ref(self)]):
            return launch(self, *args, **kwargs)
        with graph.enter_launch(self):
            result = launch(self, *args, **kwargs)
        if self in unlaunched:
            unlaunched.discard(self)
            _prepare(graph, self, handle_of)
        return result


@TWINS.contained
def _prepare(graph: "_native.Graph", owner: Any, handle_of: Any) -> None:
    if handle_of:
        graph.prepare(owner=(owner, handle_of(owner)))
    else:
        graph.retire_twin()

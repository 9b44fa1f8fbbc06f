"""Sees the graphs that a job captures and launches through NVIDIA's `cuda.bindings`, and not through torch."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._imports import when_imported
from commtrace._patches import Patches

BOUND = Feature("the launches of graphs that cuda.bindings captured are not seen", "launches")
PREFIXES = {"cuda.bindings.runtime": "cuda", "cuda.bindings.driver": "cu"}
CHANGES = re.compile(r"Graph\w*(Add|Remove|Set|Update|Copy|DestroyNode)\w*")

Arguments = tuple[Any, ...]


class _Graphs:
    """What is known of each handle. A method gets a call's first arguments, and its results if it runs afterwards."""

    def __init__(self) -> None:
        self.captures: dict[int, _native.Graph] = {}
        self.graphs: dict[int, _native.Graph] = {}
        self.launchables: dict[int, _native.Graph] = {}
        self.unlaunched: set[int] = set()

    def began(self, results: Arguments, stream: Any, *_: Any) -> None:
        if graph := _native.Graph.begin(torch.cuda.current_device(), _handle(stream)):
            self.captures[_handle(stream)] = graph

    def ending(self, stream: Any, *_: Any) -> None:
        if (graph := self.captures.get(_handle(stream))) and not graph.end():
            del self.captures[_handle(stream)]

    def ended(self, results: Arguments, stream: Any, *_: Any) -> None:
        if graph := self.captures.pop(_handle(stream), None):
            self.graphs[_handle(results[0])] = graph

    def instantiated(self, results: Arguments, handle: Any, *_: Any) -> None:
        if graph := self.graphs.get(_handle(handle)):
            self.launchables[_handle(results[0])] = graph
            self.unlaunched.add(_handle(results[0]))

    def destroying(self, handle: Any, *_: Any) -> None:
        self.graphs.pop(_handle(handle), None)
        self.launchables.pop(_handle(handle), None)

    def changing(self, *_: Any) -> None:
        """A node does not say whose it is."""
        for graph in (*self.graphs.values(), *self.launchables.values()):
            graph.retire_twin()

    def enter_launch(self, handle: Any, stream: Any) -> "_native.Launch | None":
        graph = self.launchables.get(_handle(handle))
        return graph.enter_launch(None, _handle(stream)) if graph else None

    def launched(self, handle: Any, stream: Any) -> None:
        if _handle(handle) in self.unlaunched:
            self.unlaunched.discard(_handle(handle))
            self.launchables[_handle(handle)].prepare(stream=_handle(stream))

    def clear(self) -> None:
        for known in (self.captures, self.graphs, self.launchables):
            known.clear()


def _handle(value: Any) -> int:
    return 0 if value is None else int(value)


def install(patches: Patches) -> None:
    graphs = _Graphs()
    patches.on_undo(graphs.clear)
    actions = {name: functools.partial(_patch, patches, graphs, name) for name in PREFIXES}
    patches.on_undo(when_imported(actions).cancel)


def _patch(patches: Patches, graphs: _Graphs, name: str) -> None:
    module, prefix = sys.modules[name], PREFIXES[name]
    with patches.of(BOUND) as part:
        watch = functools.partial(_watch, part, module)
        for function in [it for it in vars(module) if it.startswith(prefix + "Graph")]:
            if function.startswith(prefix + "GraphInstantiate") and not isinstance(getattr(module, function), type):
                watch(function, after=graphs.instantiated)
            elif CHANGES.fullmatch(function.removeprefix(prefix)) and not isinstance(getattr(module, function), type):
                watch(function, before=graphs.changing)
        watch(prefix + "StreamBeginCapture", after=graphs.began)
        watch(prefix + "StreamEndCapture", before=graphs.ending, after=graphs.ended)
        watch(prefix + "GraphDestroy", before=graphs.destroying)
        watch(prefix + "GraphExecDestroy", before=graphs.destroying)
        _patch_launch(part, module, prefix + "GraphLaunch", graphs)


def _watch(
    patches: Patches,
    module: Any,
    name: str,
    before: Callable[..., None] = lambda *_: None,
    after: Callable[..., None] = lambda *_: None,
) -> None:
    """Each function returns a status, which is 0 for success, and then its results."""
    original, before, after = getattr(module, name), BOUND.contained(before), BOUND.contained(after)

    @patches.replace(module, name)
    def watched(*args: Any, **kwargs: Any) -> Any:
        arguments = _in_order(original, args, kwargs) or ()
        before(*arguments)
        returned = original(*args, **kwargs)
        if not returned[0]:
            after(returned[1:], *arguments)
        return returned


@BOUND.contained
def _in_order(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Arguments:
    names = function.__code__.co_varnames[len(args) :] if kwargs else ()
    return (*args, *(kwargs[name] for name in names if name in kwargs))


def _patch_launch(patches: Patches, module: Any, name: str, graphs: _Graphs) -> None:
    original = getattr(module, name)
    enter_launch, launched = BOUND.contained(graphs.enter_launch), BOUND.contained(graphs.launched)

    @patches.replace(module, name)
    def launch(*args: Any, **kwargs: Any) -> Any:
        arguments = _in_order(original, args, kwargs) or ()
        if not (entered := enter_launch(*arguments)):
            return original(*args, **kwargs)
        with entered:
            returned = original(entered.twin, *arguments[1:]) if entered.twin else original(*args, **kwargs)
            entered.leave(bool(returned[0]))
        launched(*arguments)
        return returned

"""Times what holds the job up between its calls: garbage collections, waits for a DataLoader and compilations."""

import gc
import sys
import threading
from typing import Any

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import suppress_own
from commtrace._imports import when_imported
from commtrace._patches import Patches

INPUT = Feature("waits for a DataLoader are not told from compute")
COMPILATIONS = Feature("compilations are not told from compute")
DYNAMO = "torch._dynamo.callback"


class _Compiling(threading.local):
    start_ns = 0


_compiling = _Compiling()


def install(patches: Patches) -> None:
    gc.callbacks.append(_native.collecting)
    patches.on_undo(_forget_collections)
    with patches.of(INPUT) as part:
        from torch.utils.data import dataloader

        _time_input(part, dataloader._BaseDataLoaderIter, "__next__")
        # It starts the workers, at each epoch.
        _time_input(part, dataloader.DataLoader, "__iter__")
    patches.on_undo(when_imported({DYNAMO: lambda: _time_compilations(patches)}).cancel)


def _forget_collections() -> None:
    with suppress_own(ValueError):
        gc.callbacks.remove(_native.collecting)


def _time_input(patches: Patches, owner: type, name: str) -> None:
    fetch = getattr(owner, name)

    @patches.replace(owner, name, runs_job=True)
    def timed(*args: Any, **kwargs: Any) -> Any:
        start_ns = _native.clock_ns()
        try:
            return fetch(*args, **kwargs)
        finally:
            _native.waited_for_input(start_ns)


def _time_compilations(patches: Patches) -> None:
    """A callback that is registered would be gone after `torch.compiler.reset()`."""
    with patches.of(COMPILATIONS) as part:
        handler = sys.modules[DYNAMO].CompilationCallbackHandler
        start, end = handler.run_start_callbacks, handler.run_end_callbacks

        @part.replace(handler)
        def run_start_callbacks(*args: Any, **kwargs: Any) -> Any:
            _compiling.start_ns = _native.clock_ns()
            return start(*args, **kwargs)

        @part.replace(handler)
        def run_end_callbacks(*args: Any, **kwargs: Any) -> Any:
            start_ns, _compiling.start_ns = _compiling.start_ns, 0
            if start_ns:
                _native.compiled(start_ns)
            return end(*args, **kwargs)

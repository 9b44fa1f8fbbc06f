"""Runs functions once the job has imported certain modules, without importing them."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Actions = Mapping[str, Callable[[], object]]
"""By the full name of a module."""


class AfterImport:
    """A finder that finds nothing itself, and adds a step to the loader that the other finders choose."""

    def __init__(self, actions: Actions) -> None:
        self._actions = dict(actions)
        if actions:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        self._actions.clear()
        # An import on another thread may be going through the list, and would miss a finder if it shrank.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions or self not in sys.meta_path:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            with contextlib.suppress(AttributeError):
                self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if action := self._actions.pop(module.__name__, None):
                if not self._actions:
                    self.cancel()
                action()

        loader.exec_module = exec_module


def when_imported(actions: Actions) -> AfterImport:
    """Run now the actions of the modules that are there already, and the others after their imports."""
    present = [name for name in actions if sys.modules.get(name) is not None]
    waiting = AfterImport({name: action for name, action in actions.items() if name not in present})
    for name in present:
        actions[name]()
    return waiting

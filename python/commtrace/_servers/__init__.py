"""Records inference servers and the libraries under them, by wrapping their Python entry points as they are imported.

Each library has a table of adapters, in the module of its name. An adapter that does not fit the installed release is
left out, with a note in the trace, and the others go on.
"""

import functools
import sys
from collections import defaultdict

from commtrace._features import Feature
from commtrace._imports import when_imported
from commtrace._patches import Patches
from commtrace._servers import deep_ep, flashinfer, sglang, vllm
from commtrace._servers.adapter import Adapter, Recording

ADAPTERS = (*vllm.ADAPTERS, *sglang.ADAPTERS, *deep_ep.ADAPTERS, *flashinfer.ADAPTERS)


class Servers:
    def __init__(self, patches: Patches, recording: Recording) -> None:
        self._patches, self._recording = patches, recording
        self._adapters: dict[str, list[Adapter]] = defaultdict(list)
        for adapter in ADAPTERS:
            self._adapters[adapter.module].append(adapter)
        # The module that is importing torch at this moment has yet to define anything.
        self._unfinished = [module for module in self._adapters if _is_being_imported(module)]
        others = (module for module in self._adapters if module not in self._unfinished)
        patches.on_undo(when_imported({it: functools.partial(self._install, it) for it in others}).cancel)

    def start(self) -> None:
        """The process has made its first group."""
        while self._unfinished:
            self._install(self._unfinished.pop())

    def _install(self, module: str) -> None:
        for adapter in self._adapters[module]:
            with self._patches.of(Feature(adapter.without)) as part:
                adapter.install(part, sys.modules[module], self._recording)


def _is_being_imported(module: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False))

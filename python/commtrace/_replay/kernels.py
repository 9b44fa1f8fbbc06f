"""The functions of `--custom-op`, which run custom ops with a library's own kernels."""

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

Tensor = Any


class Kernel:
    def __init__(self, target: str) -> None:
        """`target` is MODULE:FUNCTION."""
        self._target = target
        module, _, name = target.rpartition(":")
        found = _load(module, target)
        try:
            self._function: Callable[..., object] = functools.reduce(getattr, name.split("."), found)  # type: ignore[assignment]
        except AttributeError:
            raise RuntimeError(f"--custom-op names {target}, and {found.__file__ or module} has no {name}") from None
        if not callable(self._function):
            raise RuntimeError(f"--custom-op names {target}, which is no function")

    def call(self, output: Tensor, source: Tensor, out_splits: list[int], in_splits: list[int], group: Any) -> "Handle":
        """The function gets views and lists of its own, which it is free to reshape or change."""
        with _blaming(self._target):
            result = self._function(group, output[:], source[:], list(out_splits), list(in_splits))
        return Handle(self._target, result)


class Handle:
    """What a function returned: something with `wait()`, a list of such, or anything else if the op is done."""

    def __init__(self, target: str, result: object) -> None:
        self._target = target
        self._results = list(result) if isinstance(result, list | tuple) and not hasattr(result, "wait") else [result]

    def wait(self) -> None:
        with _blaming(f"the handle from {self._target}"):
            for result in self._results:
                if hasattr(result, "wait"):
                    result.wait()


def _load(module: str, target: str) -> ModuleType:
    """A file is imported with its folder on the path, as a script is, so that it finds the modules beside it."""
    path = Path(module).expanduser().absolute() if module.endswith(".py") else None
    if path:
        if not path.is_file():
            raise RuntimeError(f"--custom-op names {target}, and there is no file {path}")
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        module = path.stem
    with _blaming(f"importing {module} for --custom-op"):
        try:
            found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            found = None
    if found is None:
        advice = "install it, put its folder on PYTHONPATH, or name its .py file"
        raise RuntimeError(f"--custom-op names {target}, and {sys.executable} has no module {module}; {advice}")
    if path and not (getattr(found, "__file__", None) and path.samefile(str(found.__file__))):
        raise RuntimeError(f"--custom-op names {target}, and another module is called {module}; rename the file")
    return found


@contextlib.contextmanager
def _blaming(who: str) -> Iterator[None]:
    """Turn an exception in the user's code into one line, which has the outermost place in that code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = (__file__, importlib.__file__, "<frozen ")
        place = next((f" at {it.filename}:{it.lineno}" for it in frames if not it.filename.startswith(ours)), "")
        raise RuntimeError(f"{who} raised {type(error).__name__}{place}: {error}") from None

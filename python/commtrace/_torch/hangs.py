"""Tells the recorder where a world's store is, so that the ranks can explain a hang through it without torch's help."""

import os
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

from commtrace import _native
from commtrace._guard import suppress_own

if TYPE_CHECKING:
    from commtrace._torch.worlds import World


def explain(world: "World", store: object, on_hang: str, *, is_default: bool) -> None:
    """`store` is the one under all prefixes."""
    if on_hang != "off" and world.size > 1:
        _native.explain_hangs(world, _address(store), is_default, on_hang == "abort", _executable())


def _address(store: object) -> tuple[str, int] | str | None:
    with suppress_own(AttributeError, RuntimeError, ValueError, OSError):
        if isinstance(store, dist.TCPStore):
            return store.host, store.port
        if isinstance(store, dist.FileStore):
            return os.path.abspath(str(store.path))
    return None


def _executable() -> str:
    """The wheel's own, which an installer puts by `lib/python3.X/site-packages` or in the folder of `--target`."""
    packages = Path(__file__).parents[2]
    prefix = packages.parent.parent.parent
    by_package = prefix / "bin" if packages.name in ("site-packages", "dist-packages") else packages / "bin"
    folders = [str(by_package), sysconfig.get_path("scripts"), *os.get_exec_path()]
    return os.path.abspath(shutil.which("commtrace", path=os.pathsep.join(folders)) or by_package / "commtrace")

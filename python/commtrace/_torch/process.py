"""What a trace says of the run and the process, so that it is enough on another machine."""

import ctypes
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from commtrace import _native
from commtrace._guard import printable, suppress_own


def as_json(**fields: Any) -> str:
    return printable(json.dumps({key: it for key, it in fields.items() if it is not None}, ensure_ascii=False))


def attempt() -> int:
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(restarts) if restarts.isdecimal() else 0


def describe(hook: str | None) -> str:
    """The `process` record."""
    library = _search("/proc/self/maps", r" (/.*/lib[nr]ccl\.so[.\d]*)\n")
    versions = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "nccl": _nccl_version(library),
        "driver": _search("/proc/driver/nvidia/version", r"\s(\d+\.\d+[.\d]*)\s"),
    }
    return as_json(
        host=os.uname().nodename,
        pid=os.getpid(),
        hook=hook,
        versions={name: str(version) for name, version in versions.items() if version},
        settings=_native.job_settings(),
        library=library,
    )


def _nccl_version(library: str | None) -> str | None:
    """That of the NCCL that torch calls, looked up as the loader does. torch knows only what it was compiled with."""
    for path in (None, library):
        with suppress_own(AttributeError, OSError):
            code = ctypes.c_int()
            if ctypes.CDLL(path, os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code)) == 0:
                return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    # It is linked into torch.
    with suppress_own(AttributeError, RuntimeError):  # torch was built without it
        return ".".join(map(str, torch.cuda.nccl.version()))
    return None


def _search(path: str, pattern: str) -> str | None:
    with suppress_own(OSError):
        found = re.search(pattern, Path(path).read_text(errors="replace"))
        return found[1] if found else None
    return None

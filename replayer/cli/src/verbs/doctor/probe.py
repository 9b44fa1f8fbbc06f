"""Says what this Python has, a JSON object a line. It needs no package, and runs on Pythons too old for commtrace."""

import sys

sys.path[:] = filter(None, sys.path)  # the current folder may hold anyone's files
IS_ACTIVATED = "commtrace" in sys.modules


def say(**found: object) -> None:
    import json

    text = json.dumps(found, ensure_ascii=False).encode(errors="replace")
    sys.stdout.buffer.write(b"\n" + text + b"\n")
    sys.stdout.flush()


def has(name: str, field: str) -> bool:
    import os

    try:
        module = __import__(name)
        say(**{field: {"version": str(module.__version__), "path": os.path.dirname(module.__file__ or "")}})
    except Exception as error:
        say(**{field + "_error": f"`import {name}` fails in {sys.executable}: {error}"})
        return False
    return True


def look_at_package() -> None:
    import site
    from pathlib import Path

    folders = [*site.getsitepackages(), site.getusersitepackages()]
    files = [Path(folder, "commtrace-activate.pth") for folder in folders]
    plugin = Path(sys.modules["commtrace"].__path__[0], "libnccl_profiler_commtrace.so")
    say(is_activated=IS_ACTIVATED, pth=next((str(file) for file in files if file.exists()), None))
    say(plugin=str(plugin) if plugin.exists() else None)


def look_at_nccl() -> None:
    """The library that torch has loaded may be another than the one that it was built with."""
    import ctypes
    import re

    with open("/proc/self/maps", errors="replace") as maps:
        loaded = re.search(r" (/.*/libnccl\.so[.\d]*)\n", maps.read())
    code = ctypes.c_int()
    if loaded and ctypes.CDLL(loaded[1]).ncclGetVersion(ctypes.byref(code)) == 0:
        say(nccl_version=f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}")


def main() -> None:
    is_too_old = sys.version_info[:2] < (3, 10)
    say(python={"version": sys.version.split()[0], "path": sys.executable}, is_too_old=is_too_old)
    if is_too_old:
        return
    has_package = has("commtrace", "package")
    if has_package:
        look_at_package()
    if not has("torch", "torch"):
        return
    torch = sys.modules["torch"]
    if not torch.distributed.is_available():
        say(torch=None, torch_error=f"torch {torch.__version__} was built without torch.distributed")
        return
    look_at_nccl()
    if has_package:
        from commtrace._torch.verdict import verdict

        say(verdict=vars(verdict()))
    say(sees_gpu=torch.cuda.is_available())


main()

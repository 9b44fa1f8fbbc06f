"""Records calls from awkward places, without torch, and prints Python's own view of each stack as JSON.

python frames.py FOLDER
"""

import asyncio
import json
import sys
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import commtrace
from commtrace import _native

expected = []


def call() -> None:
    frames, _ = traceback.extract_stack(), _native.enter_creation([0]).leave(False)
    expected.append([(frame.filename, frame.lineno, frame.name) for frame in reversed(frames)])


def deep(levels: int) -> None:
    deep(levels - 1) if levels else call()


class Made:
    def __init__(self) -> None:
        call()


async def awaited() -> None:
    await asyncio.sleep(0)
    call()


def main() -> None:
    folder = Path(sys.argv[1])
    options = {
        "max_bytes": 1 << 24,
        "spool": "off",
        "steps": (0, None),
        "hang_timeout": 0.6,
        "main_thread": threading.get_ident(),
        "device_kind": "",
        "blocking_wait": False,
        "idle_groups": [],
        "timing": "auto",
    }
    _native.start(SimpleNamespace(folder=folder, data=False, **options), None)
    _native.define_group(_native.open_world('{"world_size": 1}', 0, "{}"), '{"pg_id": 0, "ranks": [0]}')
    for _ in range(100):  # often enough for the interpreter to specialize
        Made()
        sorted([1], key=lambda _: call())
        list(call() for _ in "a")  # noqa: C400
    asyncio.run(awaited())
    deep(200)
    for line in range(0, 3000, 100):  # each code object is freed, and the next may take its address
        exec(compile("\n" * line + "call()", f"généré-数-{line}", "exec"))
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
    while not any(len(stall["threads"]) == 2 for stall in commtrace.load(folder).ranks[0].events("stall")):
        time.sleep(0.5)
    print(json.dumps(expected))


if __name__ == "__main__":
    main()

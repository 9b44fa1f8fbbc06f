"""The calls into torch of `replay --backend torch`.

`replay` starts a Python process for each rank, which runs the engine in `commtrace._engine`. The engine walks the plan,
keeps the time and writes the trace. For all that only torch can do, it calls the methods of one `Rank`, by their names.
"""

import json
from functools import partial

from commtrace import _engine


def main(functions: str, folder: str) -> None:
    """`functions` is this node's `--custom-op`, as JSON."""
    _engine.run_worker(folder, partial(_open_rank, json.loads(functions)))


def _open_rank(functions: dict[str, str], text: str) -> object:
    # Importing torch takes seconds, so it waits until the engine has read its order and can be told to stop.
    from commtrace._replay.hardware import Hardware
    from commtrace._replay.host import HostRank
    from commtrace._replay.kernels import Kernel
    from commtrace._replay.streams import StreamRank

    brief = json.loads(text)
    hardware = Hardware.choose(brief["library"], brief["device"], brief["place_on_host"])
    hardware.bind()  # a library may use the device as it is imported
    kernels = {name: Kernel(functions[name]) for name in brief["custom_ops"]}
    return (HostRank if hardware.on_host else StreamRank)(brief, hardware, kernels)

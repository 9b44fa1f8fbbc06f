"""The calls into torch of `replay --backend torch`.

`replay` starts a Python process for each rank, which runs the engine in `commtrace._native`. The engine walks the plan,
keeps the time and writes the trace. For all that only torch can do, it calls the methods of one `Rank`, by their names.
"""

import json

from commtrace import _native


def main(folder: str) -> None:
    _native.run_replay_worker(folder, _open_rank)


def _open_rank(text: str) -> object:
    # Importing torch takes seconds, so it waits until the engine has read its order and can be told to stop.
    from commtrace._replay.hardware import Hardware
    from commtrace._replay.host import HostRank
    from commtrace._replay.streams import StreamRank

    brief = json.loads(text)
    hardware = Hardware.choose(brief["library"], brief["device"], brief["place_on_host"])
    return (HostRank if hardware.on_host else StreamRank)(brief, hardware)

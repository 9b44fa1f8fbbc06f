"""Runs the executables under a cap on memory, and writes inputs that stand for much."""

import json

from support import run, under_ulimit

MOST_RANKS = 1 << 20
CAP_KIB = 1 << 20
TIMEOUT_S = 120


def capped(*command, status):
    return run([*under_ulimit("v", CAP_KIB), "commtrace", *command], status=status, timeout=TIMEOUT_S)


def profile(folder, world_size, records):
    """A profiler's trace of rank 0, with these arguments for torch's records of its ops."""
    common = {"dtype": "Float", "In msg nelems": 8, "Out msg nelems": 8, "Rank": 0, "Group size": world_size}
    common |= {"Global rank start": 0, "Global rank stride": 1, "Process Group Name": "0"}
    events = [
        {"ph": "X", "cat": "cpu_op", "name": "record_param_comms", "ts": 10 * at, "dur": 5, "args": common | args}
        for at, args in enumerate(records, 1)
    ]
    path = folder / "profile.json"
    path.write_text(json.dumps({"distributedInfo": {"rank": 0, "world_size": world_size}, "traceEvents": events}))
    return path

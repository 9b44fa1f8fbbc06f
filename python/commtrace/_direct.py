"""Has NCCL load commtrace's profiler plugin, which sees the calls that bypass torch.distributed."""

import os
from pathlib import Path

from commtrace import _children, _exits, _native
from commtrace._guard import warn
from commtrace._patches import Patches

VARIABLE = "NCCL_PROFILER_PLUGIN"
DISPLACED = "COMMTRACE_OTHER_PROFILER_PLUGIN"
"""Keeps what VARIABLE held. Commtrace's plugin loads that one, and passes the events on."""
PLUGIN = Path(__file__).with_name(_native.NCCL_PLUGIN_FILE)
LONGEST_PATH = 254
"""NCCL cuts off a longer one."""


def load_plugin(patches: Patches) -> None:
    """NCCL reads the variable when the process creates its first communicator."""
    if why := _obstacle():
        warn(f"direct NCCL calls are not recorded: {why}")
        return
    other = _native.other_nccl_plugin()
    before = _children.apply({VARIABLE: str(PLUGIN)} | ({} if other is None else {DISPLACED: other}))
    patches.on_undo(lambda: _children.apply(before))
    with patches.of(_exits.ENDINGS) as part:
        _exits.watch_exit_at_once(part)


def is_on() -> bool:
    return os.environ.get(VARIABLE, "").endswith(PLUGIN.name)


def _obstacle() -> str | None:
    if not PLUGIN.exists():
        return f"{PLUGIN} is missing; install commtrace again"
    if len(os.fsencode(PLUGIN)) > LONGEST_PATH:
        return f"NCCL cannot load a plugin whose path is as long as {PLUGIN}"
    return None

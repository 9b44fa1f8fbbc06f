"""Record the communication of a PyTorch job, and read the trace. Importing this package does not import torch."""

from commtrace._native import VERSION as __version__
from commtrace._recording import mark_idle, record, step
from commtrace._trace import End, Frame, Group, Key, Op, RankTrace, Trace, Wait, load

__all__ = [
    "End",
    "Frame",
    "Group",
    "Key",
    "Op",
    "RankTrace",
    "Trace",
    "Wait",
    "__version__",
    "load",
    "mark_idle",
    "record",
    "step",
]

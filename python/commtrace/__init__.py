"""Record the communication of a PyTorch job, and read the trace. Importing this package does not import torch."""

from commtrace._custom import CustomOp, Followed, custom_op
from commtrace._native import VERSION as __version__
from commtrace._recording import idle, is_recording, mark_idle, record, step
from commtrace._trace import End, Frame, Group, Key, Op, RankTrace, Trace, Wait, load

__all__ = [
    "CustomOp",
    "End",
    "Followed",
    "Frame",
    "Group",
    "Key",
    "Op",
    "RankTrace",
    "Trace",
    "Wait",
    "__version__",
    "custom_op",
    "idle",
    "is_recording",
    "load",
    "mark_idle",
    "record",
    "step",
]

"""Calls NCCL through ctypes, as inference servers do. STAND_IN_NCCL names a library to use instead of torch's."""

import contextlib
import ctypes
import os

TYPES = {"uint8": 1, "int64": 4, "float32": 7, "bfloat16": 9, "float8_e4m3fn": 10}
SUM = 0


class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class Nccl:
    def __init__(self):
        self._library = ctypes.CDLL(os.environ.get("STAND_IN_NCCL", "libnccl.so.2"))

    def __call__(self, function, *arguments):
        # Every argument but an id travels in a register or a stack slot of its own, so one type does for all.
        error = getattr(self._library, function)(*(ctypes.c_int64(it) if type(it) is int else it for it in arguments))
        assert error == 0, f"{function} gave {error}"

    def unique_id(self):
        self("ncclGetUniqueId", ctypes.byref(made := Id()))
        return bytes(made)

    def join(self, unique_id, size, rank):
        comm = ctypes.c_void_p()
        self("ncclCommInitRank", ctypes.byref(comm), size, Id.from_buffer_copy(unique_id.ljust(128)), rank)
        return comm

    @contextlib.contextmanager
    def group(self):
        self("ncclGroupStart")
        yield
        self("ncclGroupEnd")

"""What other tests take on trust from the stand-in. Its ranks are threads here, calling it through ctypes."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import stand_in

IN_PROGRESS, INVALID_ARGUMENT, NOT_READY = 7, 4, 600
INT32, SUM, NO_COLOR = 2, 0, -1


class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 128)]


@pytest.fixture
def library(monkeypatch):
    for name in ("STAND_IN_MAIL", "STAND_IN_DATA"):
        monkeypatch.setenv(name, str(stand_in.with_data()[name]))
    monkeypatch.delenv("NCCL_PROFILER_PLUGIN", raising=False)
    return ctypes.CDLL(stand_in.folder() / "libnccl.so.2", os.RTLD_LOCAL)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def created(function, *arguments, at=0, status=0):
    """The handle that a function writes through its argument number `at`."""
    handle = ctypes.c_void_p()
    assert function(*arguments[:at], ctypes.byref(handle), *arguments[at:]) == status
    return handle


def asked(function, comm):
    answer = ctypes.c_int()
    assert function(comm, ctypes.byref(answer)) == 0
    return answer.value


def place(library, comm):
    return (asked(library.ncclCommUserRank, comm), asked(library.ncclCommCount, comm)) if comm else None


@pytest.fixture
def world(library, threads):
    ids = (Id * 2)(Id(b"one"), Id(b"two"))
    return list(threads.map(lambda rank: created(library.ncclCommInitRankScalable, 4, rank, 2, ids, None), range(4)))


def all_reduce(library, comm, stream, value):
    buffer = ctypes.c_int32(value)
    pointer = ctypes.byref(buffer)
    assert library.ncclAllReduce(pointer, pointer, ctypes.c_size_t(1), INT32, SUM, comm, stream) == 0
    return buffer


def sums(library, comms, values):
    streams = [created(library.cuStreamCreate, 0) for _ in comms]
    buffers = [all_reduce(library, *arguments) for arguments in zip(comms, streams, values, strict=True)]
    for stream in streams:
        library.cuStreamSynchronize(stream)
    return [buffer.value for buffer in buffers]


def test_a_split_waits_for_all_and_orders_each_colour_by_key(library, threads, world):
    def split(rank, color, key):
        return threads.submit(created, library.ncclCommSplit, world[rank], color, key, None, at=3)

    early = [split(0, 5, 9), split(1, 6, 0), split(2, 5, 1)]
    assert wait(early, timeout=0.2).done == set()
    children = [future.result() for future in [*early, split(3, NO_COLOR, 0)]]
    assert [place(library, child) for child in children] == [(1, 2), (0, 1), (0, 2), None]
    assert sums(library, children[:3], [1, 10, 100]) == [101, 10, 101]


def test_a_shrink_needs_only_the_ranks_that_stay(library, threads, world):
    def shrink(rank):
        return created(library.ncclCommShrink, world[rank], (ctypes.c_int * 1)(1), 1, None, 0, at=3)

    children = list(threads.map(shrink, (0, 2, 3)))
    assert [place(library, child) for child in children] == [(0, 3), (1, 3), (2, 3)]
    assert sums(library, children, [1, 10, 100]) == [111] * 3


def test_an_op_that_lacks_a_rank_holds_up_what_follows_until_an_abort(library, world):
    first, second = (created(library.cuStreamCreate, 0) for _ in range(2))
    before, after = (created(library.cuEventCreate, 0) for _ in range(2))
    library.cuEventRecord(before, first)
    buffer = all_reduce(library, world[0], first, 1)
    library.cuEventRecord(after, first)
    library.cuStreamWaitEvent(second, after, 0)
    queries = [(library.cuEventQuery, before), (library.cuEventQuery, after), (library.cuStreamQuery, second)]
    assert [query(handle) for query, handle in queries] == [0, NOT_READY, NOT_READY]
    library.ncclCommAbort(world[0])
    assert (library.cuStreamSynchronize(second), library.cuEventQuery(after), buffer.value) == (0, 0, 1)


def test_a_communicator_in_progress_refuses_calls(library, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "0")
    first = created(library.ncclCommInitRank, 2, Id(b"a"), 0, status=IN_PROGRESS)
    assert asked(library.ncclCommGetAsyncError, first) == IN_PROGRESS
    assert library.ncclSend(None, ctypes.c_size_t(0), INT32, 1, first, None) == INVALID_ARGUMENT
    comms = [first, created(library.ncclCommInitRank, 2, Id(b"a"), 1, status=IN_PROGRESS)]
    while any(asked(library.ncclCommGetAsyncError, comm) for comm in comms):
        time.sleep(0.01)
    assert sums(library, comms, [1, 10]) == [11, 11]

    monkeypatch.setenv("STAND_IN_IN_PROGRESS_MS", "3600000")
    assert library.ncclSend(None, ctypes.c_size_t(0), INT32, 1, first, None) == IN_PROGRESS
    assert asked(library.ncclCommGetAsyncError, first) == IN_PROGRESS

"""On the PYTHONPATH of a replay on `torch`, this changes its workers' torch.

An all-reduce of certain sizes gets a fault on the last rank of its group. With STAND_IN_LOG, gloo also plays a library
that works on streams: each does its work at once, and the file gets a line for each thing that is asked of the device.
"""

import os
import signal
import sys
import time

NEVER_ENDS, RAISES, KILLS, CORRUPTS = 10001, 10002, 10003, 10004
WRONG_ELEMENT = 9000


def add_faults():
    all_reduce = torch.distributed.ProcessGroup.allreduce

    def faulty(group, tensors, *options):
        fault = tensors[0].numel() if group.rank() == group.size() - 1 else None
        if fault == NEVER_ENDS:
            time.sleep(1000)
        elif fault == RAISES:
            raise torch.distributed.DistBackendError("the link is down\n  on port 3")
        elif fault == KILLS:
            os.kill(os.getpid(), signal.SIGKILL)
        work = all_reduce(group, tensors, *options)
        if fault == CORRUPTS:
            if work is not None:  # NCCL's sync ops have none
                work.wait()
            tensors[0][[WRONG_ELEMENT, WRONG_ELEMENT + 500]] += 1
        return work

    torch.distributed.ProcessGroup.allreduce = faulty


def log(*words):
    with open(os.environ["STAND_IN_LOG"], "a") as file:
        print(*words, file=file)


class Event:
    def __init__(self, device=None, *, enable_timing=False):
        self.is_timed, self.seconds = enable_timing, None

    def record(self, stream):
        self.seconds = time.perf_counter()

    def wait(self, stream):
        log("wait")

    def query(self):
        return True

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        assert self.is_timed
        return (later.seconds - self.seconds) * 1e3


class Stream:
    def __init__(self, device, *, priority=0):
        pass

    def record_event(self):
        return Event()


class Graph:
    def __init__(self, *, capture_error_mode):
        pass

    def capture_begin(self):
        log("capture")

    def capture_end(self):
        pass

    def replay(self):
        log("replay")

    def reset(self):
        pass


def add_streams():
    from commtrace._replay.hardware import Hardware

    Hardware.on_host = False
    torch.Stream, torch.Event, torch.accelerator.Graph = Stream, Event, Graph
    torch.accelerator.set_stream = lambda stream: None
    c10d = torch.distributed.distributed_c10d
    create = c10d._new_process_group_helper
    c10d._new_process_group_helper = lambda *args, device_id, **options: create(*args, **options)


if "commtrace._replay" in " ".join(sys.orig_argv):
    import torch

    add_faults()
    if "STAND_IN_LOG" in os.environ:
        add_streams()

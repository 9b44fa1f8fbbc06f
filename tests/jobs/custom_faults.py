"""Jobs in which rank 2 never finishes a custom op: python custom_faults.py NAME --backend gloo|nccl.

The library is a signal from each rank to all, through the store. `# here` marks the line to be blamed.
"""

import contextlib
import sys
import time

import torch
import torch.distributed as dist

import commtrace
from common import drain, start


class Signals:
    def __init__(self, step):
        self.store = dist.PrefixStore(f"step{step}", dist.group.WORLD.get_group_store())
        self.is_buggy = (dist.get_rank(), step) == (2, 2)

    def send(self):
        self.store.set(str(dist.get_rank()), "sent")

    def receive(self):
        self.store.wait([str(rank) for rank in range(dist.get_world_size())])

    def spin(self):
        time.sleep(3600)  # spins


def declared(**options):
    return commtrace.custom_op("dispatch", send_bytes=[16] * dist.get_world_size(), **options)


def loses_a_signal(signals):
    """The others complete the op, and wait for rank 2 in the next."""
    with declared(async_op=True) as op:  # here
        signals.send()
    with op.waiting():
        signals.spin() if signals.is_buggy else signals.receive()


def stalls_before_sending(signals):
    """No rank completes the op. A wait for another op inside it must not end it."""
    with commtrace.custom_op("prepare", like="barrier", async_op=True) as before:
        pass
    with declared():  # here
        with before.waiting():
            pass
        if signals.is_buggy:
            signals.spin()
        signals.send()
        signals.receive()


def drops_the_handle(signals):
    """The op moves only while it is waited for."""
    with declared(async_op=True) as op:  # here
        pass
    if not signals.is_buggy:
        with op.waiting():
            signals.send()
            signals.receive()


def swallows_an_error(signals):
    with contextlib.suppress(MemoryError), declared():  # here
        if signals.is_buggy:
            raise MemoryError
        signals.send()
        signals.receive()


def kernel_never_ends(signals):
    """The op is a kernel on a stream of its own, and no host waits for it."""
    caller, own = torch.cuda.current_stream(), torch.cuda.Stream()
    with declared(async_op=True) as op:  # here
        own.wait_stream(caller)
        with torch.cuda.stream(own):
            torch.cuda._sleep(10**12 if signals.is_buggy else 10**5)
        op.runs_on(own)
    with op.waiting():
        caller.wait_stream(own)


def main():
    _, _, device = start(sys.argv[3])
    for step in range(4):
        globals()[sys.argv[1]](Signals(step))
        dist.all_reduce(torch.ones(8, device=device))
        drain(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""One-rank worlds whose signal handler raises at a chosen moment. Each catches the exception and goes on.

python interrupted.py CASE HANDLER

It prints, for each moment, whether the exception reached the job and whether the rank was still being recorded.
"""

import _thread
import contextlib
import ctypes
import functools
import json
import multiprocessing
import operator
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import commtrace

PACKAGE = os.path.dirname(commtrace.__file__)


class Stop(TimeoutError, RuntimeError, ValueError):
    """Of the kinds that a library is most likely to catch."""


def stop(*_):
    raise Stop


def stop_without_arguments(number, frame):
    del number, frame
    raise Stop


def stop_once(number, _frame):
    signal.signal(number, signal.SIG_IGN)
    raise Stop


class Stopper:
    def __call__(self, number, frame):
        del number, frame
        raise Stop


HANDLERS = {
    "ctrl_c": signal.default_int_handler,
    "exit": lambda *_: sys.exit(3),
    "raises": stop,
    "raises_once": stop_once,
    "partial": functools.partial(stop_without_arguments),
    "object": Stopper(),
}
# Takes one argument, and leaves SIGINT pending. It is all C, so the handler runs in whichever Python code comes next.
trip = functools.partial(next, iter(_thread.interrupt_main, object()))


def is_interrupted(action):
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, HANDLERS[sys.argv[2]])
    try:
        action()
        os.getpid()  # the interpreter looks for signals after a call
    except (KeyboardInterrupt, SystemExit, Stop):
        return True
    except RuntimeError as error:
        if "when running the callback" not in str(error):  # how torch passes on what a future's callback raises
            raise
        return True
    return False


def outcome(is_caught):
    return {"caught": is_caught, "recording": commtrace.is_recording()}


def start():
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def own_group():
    store = dist.HashStore()
    group = dist.ProcessGroup(store, 0, 1)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, 0, 1))
    return group


def in_backward():
    start()
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    loss.register_hook(trip)
    is_caught = is_interrupted(loss.backward)
    # Under the portable hook the exception comes from inside DDP, as it would from a hook of the job's.
    if os.environ["COMMTRACE_HOOK"] == "native":
        model(torch.ones(2)).sum().backward()
    return {"backward": outcome(is_caught)}


def at_first_op(interrupt=None):
    group = own_group()
    calls = [interrupt or functools.partial(trip, None), functools.partial(group.allreduce, [torch.ones(1)])]
    is_caught = is_interrupted(lambda: list(map(operator.methodcaller("__call__"), calls)))
    group.allreduce([torch.ones(2)]).wait()
    return {"first op": outcome(is_caught)}


def in_a_thread():
    """Only the main thread runs handlers. Another is stopped like this, as by a library that restarts a job."""

    def work():
        this, kind = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(SystemExit)
        return at_first_op(functools.partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, this, kind))

    with ThreadPoolExecutor() as pool:
        return pool.submit(work).result()


class Tripwire:
    """Leaves the signal pending at the first call that it has not seen to, from or in the recorder's Python."""

    def __init__(self, seen):
        self.seen, self.site, self.watcher = seen, None, None

    def __call__(self, frame, event, _argument):
        site = f"{frame.f_code.co_filename}:{frame.f_lineno} {event}"
        if event not in ("call", "c_call") or not site.startswith(PACKAGE) or site in self.seen:
            return None
        sys.setprofile(None)
        self.site, result = site, set()
        # The interpreter drops the result once this function has returned.
        self.watcher = weakref.ref(result, trip)
        return result

    def try_in(self, action):
        def watched():
            sys.setprofile(self)
            action()
            sys.setprofile(None)

        return is_interrupted(watched)


def hook_with_futures(_state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def train():
    tensor = torch.ones(2)
    dist.all_reduce(tensor)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    work.is_completed()
    dist.all_reduce(tensor, async_op=True).get_future()
    torch.futures.wait_all([dist.all_reduce(tensor, async_op=True).get_future()])
    functional.wait_tensor(functional.all_reduce(tensor, "sum", dist.group.WORLD))
    with contextlib.suppress(NotImplementedError), dist._coalescing_manager():
        dist.all_reduce(tensor)
    with commtrace.custom_op("reduce", dist.group.WORLD, like="all_reduce", input=tensor):
        pass
    own_group().allreduce([tensor]).wait()
    for hook in (None, hook_with_futures):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        if hook:
            model.register_comm_hook(None, hook)
        model(tensor).sum().backward()
        torch.optim.SGD(model.parameters()).step()


def anywhere_in_training():
    start()
    train()
    outcomes = {}
    while True:
        tripwire = Tripwire(outcomes)
        is_caught = tripwire.try_in(train)
        if tripwire.site is None:
            break
        outcomes[tripwire.site] = outcome(is_caught)
    model = DistributedDataParallel(torch.nn.Linear(3, 3))
    model(torch.ones(3)).sum().backward()  # the last pass
    return outcomes


def start_once(seen, results):
    tripwire = Tripwire(seen)
    is_caught = tripwire.try_in(start)
    own_group().allreduce([torch.ones(1)]).wait()
    results.put((tripwire.site, outcome(is_caught)))


def anywhere_in_start_up():
    outcomes, forks = {}, multiprocessing.get_context("fork")
    results = forks.SimpleQueue()
    while True:
        process = forks.Process(target=start_once, args=(outcomes, results))
        process.start()
        process.join()
        assert process.exitcode == 0
        site, found = results.get()
        if site is None:
            return outcomes
        outcomes[site] = found


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(json.dumps(globals()[sys.argv[1]]()))

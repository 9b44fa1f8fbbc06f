"""One-rank worlds that end in every way. Each runs in a fork, so that torch is imported once.

It prints each ending's process id and exit status as JSON.
"""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def communicate() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


def fail() -> None:
    raise ValueError("bad batch")  # the error


def exit_while_handling() -> None:
    try:
        fail()
    except ValueError:
        sys.exit(4)


def fail_under_own_hook() -> None:
    sys.excepthook = lambda *_: None
    fail()


def get(number: int) -> None:
    os.kill(os.getpid(), number)
    time.sleep(60)


def handle_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    get(signal.SIGTERM)


def ignore_sighup() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.kill(os.getpid(), signal.SIGHUP)


def crash_under_faulthandler() -> None:
    faulthandler.enable()
    ctypes.string_at(0)


ENDINGS: dict[str, Callable[[], object]] = {
    "returns": lambda: None,
    "exit_0": lambda: sys.exit(0),
    "exit_3": lambda: sys.exit(3),
    "hard_exit_0": lambda: os._exit(0),
    "hard_exit_5": lambda: os._exit(5),
    "exception": fail,
    "exit_while_handling": exit_while_handling,
    "own_excepthook": fail_under_own_hook,
    "sigint": lambda: get(signal.SIGINT),
    "sigterm": lambda: get(signal.SIGTERM),
    "sighup": lambda: get(signal.SIGHUP),
    "sigkill": lambda: get(signal.SIGKILL),
    "abort": os.abort,
    "segfault": lambda: ctypes.string_at(0),
    "faulthandler": crash_under_faulthandler,
    "handled_sigterm": handle_sigterm,
    "ignored_sighup": ignore_sighup,
}


def child(_index: int, fails: bool) -> None:
    communicate()
    if fails:
        fail()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    outcomes = {}
    for name, end in ENDINGS.items():
        if (pid := os.fork()) == 0:
            communicate()
            end()
            return
        outcomes[name] = (pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    for name, fails in (("process", False), ("failing_process", True)):
        process = multiprocessing.get_context("fork").Process(target=child, args=(0, fails))
        process.start()
        process.join()
        outcomes[name] = (process.pid, process.exitcode)
    (process,) = torch.multiprocessing.spawn(child, (True,), join=False).processes
    process.join()
    outcomes["failing_spawn"] = (process.pid, process.exitcode)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()

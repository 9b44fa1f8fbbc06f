"""Two ranks that meet in a store which this script looks after, and that abort if they hang.

own_stores.py FOLDER keys               prints the keys about hangs: while the job moves, while it waits, and after it
own_stores.py FOLDER loses SIGNAL       sends the store's server that signal, after which one rank waits for the other
own_stores.py FOLDER hangs STORE        deadlocks. STORE is `file`, `without_libuv` or `again`, a second rendezvous
own_stores.py FOLDER hangs LACK         deadlocks with `few_files` or with `no_executable`
"""

import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import commtrace
from commtrace._torch import hangs
from forks import fork_ranks, join
from ports import reserve_port

folder, what, *options = sys.argv[1:]
port, second_port, context = reserve_port(), reserve_port(), multiprocessing.get_context("fork")
has_moved, goes_on, stops_waiting = context.Barrier(3), context.Event(), context.Event()


def serve():
    _server = dist.TCPStore("127.0.0.1", port, is_master=True, use_libuv=options != ["without_libuv"])
    time.sleep(3600)


def client():
    return dist.TCPStore("127.0.0.1", port)


def keys(store):
    return sorted(key.rpartition("/hang/")[2] for key in store.list_keys() if "/hang/" in key)


def member(rank):
    with commtrace.record(Path(folder, "shards"), on_hang="abort"):
        store = dist.FileStore(f"{folder}/store", 2) if options == ["file"] else client()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        if options == ["again"]:
            dist.barrier()
            dist.destroy_process_group()
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{second_port}", rank=rank, world_size=2)
        for _ in range(50):
            dist.all_reduce(torch.ones(1))
            time.sleep(0.01)
        if what == "hangs":
            dist.recv(torch.ones(1), 1 - rank)
        has_moved.wait()
        goes_on.wait()
        if rank == 0:
            stops_waiting.wait()
        dist.barrier()
    time.sleep(0.2)


if options == ["few_files"]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
if options == ["no_executable"]:
    hangs._executable = lambda: f"{folder}/commtrace"
    os.environ["COMMTRACE_HANG_TIMEOUT"] = "5"
server = context.Process(target=serve, daemon=True)
server.start()
ranks = fork_ranks(2, member)
try:
    if what == "hangs":
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [3, 3]
        sys.exit()
    has_moved.wait()
    if what == "keys":
        store = client()
        print(json.dumps(keys(store)))
        goes_on.set()
        while "state" not in keys(store):
            time.sleep(0.1)
        print(json.dumps(keys(store)))
    else:
        os.kill(server.pid, int(options[0]))
        goes_on.set()
        time.sleep(12 if int(options[0]) == signal.SIGSTOP else 5)
    stops_waiting.set()
    join(ranks)
    if what == "keys":
        print(json.dumps(keys(store)))
finally:
    server.kill()

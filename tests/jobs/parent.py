"""Starts two ranks inside a `record` block, in each of several ways, and with a folder for each.

parent.py FOLDER
"""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import commtrace


def rank_main(rank: int, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for step in range(3):
        dist.all_reduce(torch.ones(step + 1))
        commtrace.step()
    dist.barrier()
    time.sleep(0.2)  # for gloo to free its last tensor before Python shuts down


def rank_with_block(rank: int, store: str) -> None:
    with commtrace.record(Path(store).with_name("own"), labels={"way": "own"}):
        rank_main(rank, store)


def main(folder: Path) -> None:
    def start(name: str, method: str = "forkserver", target=rank_main) -> None:
        torch.multiprocessing.start_processes(target, (str(folder / f"{name}.store"),), 2, start_method=method)

    def block(name: str):
        return commtrace.record(folder / name, labels={"way": name}, steps="1..3")

    multiprocessing.set_forkserver_preload(["torch"])
    before = dict(os.environ)
    for name, method in (("fork", "fork"), ("spawn", "spawn"), ("new_server", "forkserver")):
        with block(name):
            start(name, method)
    start("outside")
    with block("old_server"):
        start("old_server")
    with block("overruled"):
        start("overruled", target=rank_with_block)
    with block("subprocess"):
        command = [sys.executable, __file__, str(folder / "subprocess.store")]
        ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
        assert [rank.wait() for rank in ranks] == [0, 0]
    assert dict(os.environ) == before


if __name__ == "__main__":
    if len(sys.argv) > 2:
        rank_main(int(sys.argv[2]), sys.argv[1])
    else:
        main(Path(sys.argv[1]))

"""A launcher that imports torch once and forks its ranks, which costs a fifth of what torchrun does.

python forked.py RANKS JOB [ARGUMENT...]
"""

import os
import runpy
import sys

import torch.multiprocessing

from ports import reserve_port


def run_rank(rank: int, command: list[str]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def main() -> None:
    ranks, *command = sys.argv[1:]
    port = reserve_port()
    os.environ.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.multiprocessing.start_processes(run_rank, (command,), int(ranks), start_method="fork")


if __name__ == "__main__":
    main()

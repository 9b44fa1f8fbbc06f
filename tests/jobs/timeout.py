"""Rank 1 never comes to the last all-reduce. The others time out, and then all dump gloo's Flight Recorder.

python forked.py 3 timeout.py FOLDER
"""

import contextlib
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from common import start


def main() -> None:
    folder, (rank, world, _) = Path(sys.argv[1]), start("gloo")
    for count in range(12):
        dist.all_reduce(torch.ones(1 + count))
    if rank == 1:
        while len(list(folder.iterdir())) < world - 1:
            time.sleep(0.1)
    else:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=1)
        with contextlib.suppress(RuntimeError):
            dist.group.WORLD.allreduce([torch.ones(100)], options).wait()
        time.sleep(0.2)  # gloo retires the op after its caller has gone on
    (folder / f"dump{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    os._exit(0)


if __name__ == "__main__":
    main()

"""Runs several small jobs in one set of ranks, each recorded with its data into FOLDER/NAME.

NAME:HOOK chooses the hook, NAME:off leaves the data out, and NAME:again is a second run.
What a job returns is stored as FOLDER/NAME-RANK.json.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist

import commtrace
from common import drain, start
from workloads import Job


def main(scenarios):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("backend")
    parser.add_argument("names", nargs="+")
    args = parser.parse_args()
    job = Job(*start(args.backend), width=32)
    dist.barrier()
    for name in args.names:
        scenario, _, hook = name.partition(":")
        torch.manual_seed(0)
        with commtrace.record(
            args.folder / name, data=hook != "off", hook=None if hook in ("", "off", "again") else hook
        ):
            result = scenarios[scenario](job)
            drain(job.device)
        (args.folder / f"{name}-{job.rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()

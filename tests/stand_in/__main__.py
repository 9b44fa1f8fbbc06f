"""Runs a command on the stand-in, and prints each device's NCCL calls."""

import argparse
import os
import subprocess
import sys

from stand_in import folder, for_torch
from stand_in.listing import calls_by_device

parser = argparse.ArgumentParser(prog="python -m stand_in", description=__doc__)
parser.add_argument("--gpus", type=int, default=4)
parser.add_argument("command", nargs="+")
args = parser.parse_args()

variables = for_torch(args.gpus) | {"STAND_IN_LOG": folder() / "log"}
status = subprocess.call(args.command, env=os.environ | {name: str(value) for name, value in variables.items()})
for device, calls in calls_by_device(variables["STAND_IN_LOG"]).items():
    print(*(f"{device}: {call}" for call in calls), sep="\n")
sys.exit(status)

"""A small server on gloo, which marks its passes and its waits as a server's adapter does.

small_server.py WAY ENDING

WAY is how ranks get their requests: `queue` (each blocks on its own, as in vLLM), `polls` (all loop over a small
broadcast, as in SGLang), `socket` (all wait in that broadcast for rank 0, which blocks) or `unmarked` (the same, and
only rank 0 says that it waits).

ENDING is `finishes`, `idles`, `skips` (rank 1 misses a request), `stalls` (it stops in a pass) or `strays` (it stops
after one).
"""

import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist

import commtrace
from common import start
from commtrace._torch import passes

FOREVER = 3600
PAUSE_S = 0.4
way, ending = sys.argv[1:]
rank, _, _ = start("gloo")
control = dist.new_group()


def wait_for_request(seconds):
    due, has_request = time.monotonic() + seconds, torch.zeros(1)
    while not has_request:
        with commtrace.idle("the message queue") if rank == 0 or way != "unmarked" else nullcontext():
            if way == "queue" or (rank == 0 and way != "polls"):
                time.sleep(seconds)  # waits
            has_request.fill_(time.monotonic() >= due)
            if way != "queue":
                dist.broadcast(has_request, 0, control)
        time.sleep(0.002)


def forward(phase, tokens, seconds=0.002):
    passes.begin_pass()
    time.sleep(seconds)  # computes
    dist.all_reduce(torch.ones(tokens, 8))  # reduces
    passes.end_pass(phase, "full" if phase == "decode" else "none", tokens)


for _ in range(3):
    wait_for_request(PAUSE_S)
    forward("prefill", 256, 0.03)
    for _ in range(5):
        forward("decode", 1)
if ending == "skips":
    wait_for_request(PAUSE_S)
if ending == "strays" and rank == 1:
    time.sleep(FOREVER)  # strays
elif ending in ("idles", "strays") or (ending == "skips" and rank == 1):
    wait_for_request(FOREVER)
elif ending != "finishes":
    forward("decode", 1, FOREVER if rank == 1 else 0)

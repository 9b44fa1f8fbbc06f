"""Runs the jobs in jobs/serving, which need the servers' own Python code. scripts/test.sh installs that."""

import contextlib
import os
from collections import Counter
from pathlib import Path

import pytest

import stand_in
from diagnoses import forked
from support import JOBS, fork_server, has_torch, run

PACKAGES = Path(os.environ.get("TESTS_SERVERS", JOBS.parents[1] / ".venvs/servers/site-packages")).resolve()
HANG_TIMEOUT_S = 4


def search_path():
    if not has_torch():
        pytest.skip("needs torch")
    assert (PACKAGES / "vllm").is_dir(), f"{PACKAGES} lacks the servers; run scripts/test.sh, or set TESTS_SERVERS"
    return {"PYTHONPATH": os.pathsep.join(map(str, [JOBS / "serving", PACKAGES]))}


@contextlib.contextmanager
def preloaded(job):
    """The stand-in's environment, with a fork server that imports what `job` does, which takes many seconds."""
    with fork_server(stand_in.for_torch() | search_path() | {"TESTS_PRELOADED": job}) as env:
        yield env


def record(env, folder, job, *args, ranks=2, hangs=False, options=()):
    trace, timeout = folder / "trace.msgpack", ["--hang-timeout", HANG_TIMEOUT_S] if hangs else []
    command = [
        "commtrace",
        "record",
        "-o",
        trace,
        *timeout,
        *options,
        "--",
        *forked(f"serving/{job}", *args, ranks=ranks),
    ]
    run(command, env, status=3 if hangs else 0)
    return trace


def device_ops(trace, rank):
    """A rank's ops on a GPU, by their group's description, their name or kind, and whether a graph holds them."""
    on_device = (op for op in trace.ranks[rank].ops if trace.groups[op.key.pg_id].backend != "gloo")
    return Counter(
        (trace.groups[op.key.pg_id].description, op.name or op.kind, op.graph is not None) for op in on_device
    )


def passes(rank):
    return [(step["phase"], step["graph_mode"], step.get("tokens")) for step in rank.events("step")]


def notes(trace):
    return {note["text"] for rank in trace.ranks for note in rank.events("note")}

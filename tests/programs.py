"""Writes traces by hand, as JSON Lines, and replays them with the installed executables."""

import json
from collections import Counter

import pytest

from support import run

BACKENDS = ["cpu", pytest.param("nccl", marks=pytest.mark.gpu)]


class Program:
    """A trace in the making. Group 0 is the world, and keys are counted as the recorder counts them."""

    def __init__(self, world, **group):
        self.ranks = list(range(world))
        self.lines = []
        self._seq = Counter()
        self.group(self.ranks, **group)

    def add(self, event, **fields):
        self.lines.append({"event": event, **fields})

    def group(self, ranks, **fields):
        pg_id = sum(line["event"] == "group" for line in self.lines)
        self.add("group", pg_id=pg_id, ranks=ranks, **fields)
        return pg_id

    def op(self, rank, kind, count=0, out=None, *, group=0, key=None, dtype="float32", is_async=False, **fields):
        """Add an op and return its key. Given a key, it joins that batch."""
        is_p2p = kind in ("send", "recv")
        if key is None:
            self._seq[rank, is_p2p, group] += 1
            key = [self._seq[rank, is_p2p, group], is_p2p, group]
        in_count = 0 if kind == "recv" else count
        out_count = 0 if kind == "send" else count if out is None else out
        fields["async"] = is_async or is_p2p
        self.add("op", rank=rank, key=key, kind=kind, dtype=dtype, in_count=in_count, out_count=out_count, **fields)
        return key

    def everywhere(self, *args, **fields):
        return [self.op(rank, *args, **fields) for rank in self.ranks]

    def wait(self, rank, key, **fields):
        self.add("wait", rank=rank, key=key, **fields)

    def count(self, event):
        return sum(line["event"] == event for line in self.lines)

    def save(self, folder, name="trace.jsonl"):
        path = folder / name
        path.write_text("".join(json.dumps(line) + "\n" for line in self.lines))
        return path


def replay(trace, backend, *options, status=0):
    result = run(["replay", trace, "--backend", backend, "--json", *options], status=status)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def has_issued(kind, scratch):
    """Whether the replay that is running with `scratch` as its TMPDIR has issued an op of this kind."""
    return any(kind in run(["commtrace", "show", folder], status=None).stdout for folder in scratch.iterdir())


def show(trace, *options):
    return json.loads(run(["commtrace", "show", trace, "--json", *options]).stdout)


def why(trace, *options):
    return json.loads(run(["commtrace", "why", trace, "--json", *options]).stdout)


def records(trace, event=None):
    text = run(["commtrace", "export", trace, "--format", "jsonl", "-o", "-"]).stdout
    return [line for line in map(json.loads, text.splitlines()) if event in (None, line["event"])]

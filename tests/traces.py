"""What the tests ask of a recorded trace."""

import contextlib
import struct
from collections import Counter
from itertools import pairwise
from pathlib import Path

import commtrace
from commtrace import Op, RankTrace, Trace, Wait
from support import JOBS

CALLS = ("op", "wait", "new_group", "destroy_group", "graph_launch", "host_sync")


def load_if_there(folder: Path) -> Trace | None:
    with contextlib.suppress(OSError, ValueError):
        return commtrace.load(folder)
    return None


def hook_of(rank: RankTrace) -> str:
    (process,) = rank.events("process")
    return process["hook"]


def unmatched_waits(rank: RankTrace) -> list[Wait]:
    """The waits that name no op before them."""
    issued = {}
    for op in rank.ops:
        issued.setdefault((op.key, op.member), op.t_ns)
        issued.setdefault((op.key, None), op.t_ns)
    return [wait for wait in rank.waits if issued.get((wait.key, wait.member), float("inf")) > wait.t_ns]


def never_waited(rank: RankTrace) -> list[Op]:
    waited = {(wait.key, wait.member) for wait in rank.waits}
    return [op for op in rank.ops if op.is_async and not waited & {(op.key, None), (op.key, op.member)}]


def open_calls(rank: RankTrace) -> list[str]:
    """The kinds of the calls that no `return` record follows."""
    entered: dict[int, list[str]] = {}
    for record in rank.records:
        if record["event"] in CALLS:
            entered.setdefault(record.get("thread", 0), []).append(record["event"])
        elif record["event"] == "return":
            assert entered.pop(record.get("thread", 0), None), f"{record} leaves no call"
    return [call for calls in entered.values() for call in calls]


def assert_sound(trace: Trace, hook: str) -> None:
    """Everything that holds for the trace of any healthy job."""
    assert trace.warnings == []
    for rank in trace.ranks:
        assert (hook_of(rank), rank.end.state, rank.events("note")) == (hook, "finished", [])
        assert (unmatched_waits(rank), never_waited(rank), open_calls(rank)) == ([], [], [])
        counters: Counter[tuple[bool, int]] = Counter()
        for op in rank.ops:
            counters[op.key[1:]] += not op.member
            assert op.key.seq == counters[op.key[1:]]
            assert op.key.is_p2p == (op.kind in ("send", "recv"))
            assert rank.rank in trace.groups[op.key.pg_id].ranks


def site_of(job: str, text: str) -> str:
    """`job.py:41`, for the one line of a job that holds `text`."""
    (line,) = [number for number, line in enumerate((JOBS / job).read_text().splitlines(), 1) if text in line]
    return f"{job}:{line}"


def header(folder: Path, rank: int) -> dict[str, int]:
    """The words of a shard's header that a supervisor reads."""
    (shard,) = folder.glob(f"*-rank{rank}-*.shard")
    with shard.open("rb") as file:
        words = struct.unpack("<23Q", file.read(23 * 8))
    return {"heartbeat_ns": words[16], "stuck_since_ns": words[17], "progress": words[18], "gone_ns": words[22]}


def calls(rank: RankTrace) -> str:
    """The rank's ops, waits and steps, with the returns that follow them: "op return wait return"."""
    events = [it["event"] for it in rank.records if it["event"] in (*CALLS, "return", "step")]
    kept = ("op", "wait", "step")
    return " ".join(it for before, it in pairwise(["", *events]) if it in kept or (it == "return" and before in kept))

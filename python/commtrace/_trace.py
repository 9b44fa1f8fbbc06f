"""A trace as Python objects. The fields are those of the records in schemas/SPEC.md."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from commtrace import _native

Record = dict[str, Any]


class Key(NamedTuple):
    """The name of an op, or of a batch of ops, on one rank."""

    seq: int
    is_p2p: bool
    pg_id: int


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int | None = None
    function: str = ""
    internal: bool = False


@dataclass(frozen=True, slots=True)
class Group:
    pg_id: int
    ranks: tuple[int, ...]
    name: str | None = None
    backend: str | None = None
    init: str = "unknown"
    description: str | None = None
    parent: int | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    high_priority: bool = False
    idle: bool = False
    comm_id: str | None = None
    """NCCL's id, if it is a communicator on which the job calls NCCL directly."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _Call:
    """Where and when a call was made."""

    graph: int | None = None
    stream: int = 0
    thread: int = 0
    t_ns: int | None = None
    site: str | None = None
    stack: tuple[Frame, ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Op(_Call):
    """A collective, a send or a receive. Counts are in elements, and ranks are global."""

    rank: int
    key: Key
    kind: str
    dtype: str = "unknown"
    in_count: int | None = None
    out_count: int | None = None
    is_async: bool = False
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    in_splits: tuple[int, ...] = ()
    out_splits: tuple[int, ...] = ()
    member: int | None = None
    same_call: bool = False
    in_place: bool = False
    scattered: bool = False
    in_addr: int | None = None
    out_addr: int | None = None
    name: str | None = None
    ready_ns: int | None = None
    """When all that was ahead of it on its rank's device had completed."""
    done_ns: int | None = None
    like: str | None = None
    """For a custom op, the kind whose counts, splits and root it has."""


@dataclass(frozen=True, slots=True)
class Wait(_Call):
    """A wait for the op or batch with the same key on the same rank."""

    rank: int
    key: Key | None = None
    member: int | None = None
    blocks: bool = False
    by_future: bool = False
    stalled_ns: int | None = None
    """How long it held up its stream."""


@dataclass(frozen=True, slots=True)
class End:
    """How a rank ended: finished, died, stalled, running or unknown."""

    state: str = "unknown"
    signal: int | None = None
    exit_code: int | None = None
    exception: str | None = None
    traceback: tuple[Frame, ...] = ()
    reason: str | None = None


@dataclass(frozen=True)
class RankTrace:
    rank: int
    ops: list[Op]
    waits: list[Wait]
    end: End
    records: list[Record] = field(repr=False)
    """Every record of the rank, in order, in its JSON Lines form."""

    def events(self, event: str) -> list[Record]:
        """The records of one type, such as "step"."""
        return [record for record in self.records if record["event"] == event]


@dataclass(frozen=True)
class Trace:
    world: str
    labels: Mapping[str, str]
    groups: dict[int, Group]
    ranks: list[RankTrace] = field(repr=False)
    warnings: list[str]

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    @property
    def ops(self) -> list[Op]:
        return [op for rank in self.ranks for op in rank.ops]

    @property
    def waits(self) -> list[Wait]:
        return [wait for rank in self.ranks for wait in rank.waits]


def load(path: str | os.PathLike[str], world: int | str | None = None) -> Trace:
    """Read a trace file, a folder of shards or JSON Lines.

    `world` chooses among the worlds of a folder, by its number from 1 or by the start of its id. Raises OSError if
    `path` cannot be read, and ValueError if it is no trace or `world` does not settle which one.
    """
    text, warnings = _native.read_trace(path, None if world is None else str(world))
    records = map(json.loads, text.splitlines())
    run = next(records)
    groups, by_rank = {}, list[list[Record]]([] for _ in range(run["world_size"]))
    for record in records:
        if record["event"] == "group":
            groups[record["pg_id"]] = _build(Group, record)
        else:
            by_rank[record["rank"]].append(record)
    direct = {pg_id for pg_id, group in groups.items() if group.comm_id}
    ranks = [_rank_trace(rank, records, direct) for rank, records in enumerate(by_rank)]
    return Trace(run.get("world", ""), run.get("labels", {}), groups, ranks, warnings)


def _rank_trace(rank: int, records: list[Record], direct: set[int]) -> RankTrace:
    stacks = {record["id"]: _frames(record["frames"]) for record in records if record["event"] == "stack"}

    def call(record: Record) -> Record:
        key, stack = record["key"] and Key(*record["key"]), stacks.get(record.get("stack"), ())
        return record | {"key": key, "stack": stack, "is_async": record.get("async")}

    times, stalls, peers = {}, defaultdict[Key, deque[int]](deque), {}
    for record in records:
        if record["event"] == "done" and record["key"] and "done_ns" in record and "launch" not in record:
            ready_ns = record["done_ns"] - record["duration_ns"] if "duration_ns" in record else None
            times[Key(*record["key"])] = {"ready_ns": ready_ns, "done_ns": record["done_ns"]}
        elif record["event"] == "waited" and record["key"]:
            stalls[Key(*record["key"])].append(record["stalled_ns"])
        elif record["event"] == "source" and record["key"][2] in direct:
            peers[Key(*record["key"]), record.get("member")] = {"peer": record["peer"]}

    def later(op: Record) -> Record:
        return op | times.get(op["key"], {}) | peers.get((op["key"], op.get("member")), {})

    def stall(wait: Record) -> Record:
        unclaimed = stalls.get(wait["key"]) if "graph" not in wait else None
        return wait | {"stalled_ns": unclaimed.popleft() if unclaimed else None}

    ops = [_build(Op, later(call(it))) for it in records if it["event"] == "op"]
    waits = [_build(Wait, stall(call(record))) for record in records if record["event"] == "wait"]
    end = _build(End, records[-1] | {"traceback": _frames(records[-1].get("traceback", []))})
    return RankTrace(rank, ops, waits, end, records)


def _frames(frames: list[Record]) -> tuple[Frame, ...]:
    return tuple(_build(Frame, frame) for frame in frames)


T = TypeVar("T", Frame, Group, Op, Wait, End)


def _build(kind: type[T], record: Record) -> T:
    values: Record = {each.name: record[each.name] for each in fields(kind) if each.name in record}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return kind(**values)

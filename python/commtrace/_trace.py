"""A trace as Python objects. The fields are those of the records in schemas/SPEC.md."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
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
    idle_ns: int | None = None
    """For how long by then it had been waiting for work."""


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
        records = self.records if "records" in vars(self) else _parse(vars(self)["_stored"].json_lines(event))
        return [record for record in records if record["event"] == event]

    def __getstate__(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


class _StoredRecords:
    """Makes the `records` of a loaded rank at their first use. They take many times as long as all else."""

    def __get__(self, rank: RankTrace | None, owner: object = None) -> object:
        return (
            self if rank is None else vars(rank).setdefault("records", _parse(vars(rank)["_stored"].json_lines(None)))
        )


RankTrace.records = _StoredRecords()  # type: ignore[assignment]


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
    lines, ranks, warnings = _native.read_trace(path, None if world is None else str(world), sys.modules[__name__])
    run, *records = _parse(lines)
    groups = {record["pg_id"]: _build(Group, record) for record in records}
    traces = [_rank_trace(rank, *parts) for rank, parts in enumerate(ranks)]
    return Trace(run.get("world", ""), run.get("labels", {}), groups, traces, warnings)


def _rank_trace(rank: int, ops: list[Op], waits: list[Wait], last: bytes, stored: _native.Records) -> RankTrace:
    trace = object.__new__(RankTrace)
    vars(trace).update(rank=rank, ops=ops, waits=waits, end=_end(last), _stored=stored)
    return trace


@lru_cache(maxsize=16)
def _end(line: bytes) -> End:
    record = json.loads(line)
    return _build(End, record | {"traceback": [_build(Frame, frame) for frame in record.get("traceback", [])]})


def _parse(lines: bytes) -> list[Record]:
    # As one list, the records share their keys.
    records: list[Record] = json.loads(b"[%b]" % lines.rstrip().replace(b"\n", b","))
    return records


T = TypeVar("T", Frame, Group, End)


def _build(kind: type[T], record: Record) -> T:
    values: Record = {name: record[name] for name in kind.__dataclass_fields__ if name in record}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return kind(**values)

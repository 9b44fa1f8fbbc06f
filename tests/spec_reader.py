"""Reads a whole, undamaged trace file with stock libraries, by schemas/SPEC.md alone.

A record is a dict with the names of the JSON Lines form. Enums stay numbers, and nested structures lists.
"""

import copy
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import zstandard

Record = dict[str, Any]

SCHEMA = json.loads((Path(__file__).parents[1] / "schemas/trace.schema.json").read_text())
TYPES = {it["x-number"]: (it["properties"]["event"]["const"], it["x-fields"]) for it in SCHEMA["oneOf"]}
BLOCK = 19
MODULUS = 1 << 64
# The values that are predicted to be what they last were, and their columns.
AS_LAST = {
    "op": {"in_addr": 6, "out_addr": 6},
    "done": {"duration_ns": 10, "queued_ns": 11, "launch": 5},
    "waited": {"stalled_ns": 12},
    "compute": {"duration_ns": 10},
    **{event: {"id": 5} for event in ("event_record", "stream_wait", "host_sync", "stack")},
    **{event: {"pg_id": 5} for event in ("new_group", "destroy_group")},
}


def read(data: bytes) -> list[Record]:
    """The world's records, and then each rank's."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    stacks: dict[int, list[Any]] = {}
    ranks: dict[int, list[Record]] = defaultdict(list)
    for tag, *fields in unpacker:
        if tag == "stack":
            stacks |= {record["id"]: record["frames"] for record in run_of(fields[-1], stacks)}
        elif tag == "chunk":
            owner = {"rank": fields[0]} if fields[0] >= 0 else {}
            ranks[fields[0]] += (record | owner for record in run_of(fields[-1], stacks))
    return [record for rank in sorted(ranks) for record in ranks[rank] if record["event"] != "unknown"]


def run_of(arrays: list[Any], stacks: dict[int, list[Any]]) -> Iterator[Record]:
    time = 0
    for number, dt, *values in arrays:
        if number == BLOCK:
            _, packed, runs, *_ = values
            numbers = (
                n for first, count in zip(runs[::2], runs[1::2], strict=True) for n in range(first, first + count)
            )
            yield from Block(packed).records(stacks[number] for number in numbers)
            continue
        time = (time + (dt or 0)) % MODULUS
        event, names = TYPES.get(number, ("unknown", []))
        yield {"event": event, "t_ns": None if dt is None else time, **dict(zip(names, values, strict=False))}


def columns_of(columns: list[Any], bits: bytes) -> Iterator[list[int]]:
    at = 0
    for index, (factor, tokens, *_) in enumerate(columns):
        errors, rest = [], iter(tokens)
        for z in rest:
            if z >= 128:
                n = z - 121
                if index in (0, 4, 5, 6, 7):
                    low = int.from_bytes(bytes(itertools.islice(rest, (n + 7) // 8)), "little")
                else:
                    low, at = int.from_bytes(bits[at // 8 : at // 8 + 9], "little") >> at % 8, at + n
                z = 2**n + low % 2**n
            errors.append(factor * (-(z + 1) // 2 if z % 2 else z // 2))
        yield errors


class Block:
    def __init__(self, packed: bytes) -> None:
        self.start, bits, columns, templates, whole, *_ = msgpack.unpackb(zstandard.decompress(packed))
        self.columns = [iter(errors) for errors in columns_of(columns, bits)] or [iter([])]
        self.templates, self.whole = list(run_of(templates, {})), run_of(whole, {})
        self.counters = list(dict.fromkeys(tuple(it["key"][1:]) for it in self.templates if it.get("key")))
        self.last: dict[Any, int] = defaultdict(int)
        self.marks: list[int] = []
        self.now = self.call = 0

    def take(self, column: int, prediction: int = 0) -> int:
        return (prediction + next(self.columns[column])) % MODULUS

    def again(self, column: int, *name: Any, more: int = 0) -> int:
        self.last[name] = self.take(column, self.last[name] + more)
        return self.last[name]

    def records(self, stacks: Iterator[list[Any]]) -> Iterator[Record]:
        unused = itertools.count()
        for number in self.columns[0]:
            if number == 0:
                yield next(self.whole)
                continue
            template = next(unused) if number == 1 else number - 2
            row = copy.deepcopy(self.templates[template])
            if row["t_ns"] is not None:
                row["t_ns"] = self.time(row["event"], template)
            self.fill(row, template)
            yield row | {"frames": next(stacks)} if row["event"] == "stack" else row

    def time(self, event: str, template: int) -> int:
        if event == "return":
            gap = self.again(2, "return after", self.call)
        elif event in ("done", "waited", "reached"):
            gap = self.again(3, "gap", template)
        else:
            gap, self.call = self.again(1, "gap", template), template
        self.now, self.start = (self.now + self.start + gap) % MODULUS, 0
        return self.now

    def fill(self, row: Record, template: int) -> None:
        event, slot = row["event"], -7 % 64
        if key := row.get("key"):
            key[0] = self.again(4, event, *key[1:], more=1)
            slot = (key[0] + 7 * self.counters.index(tuple(key[1:]))) % 64
        for name, column in AS_LAST.get(event, {}).items():
            if row.get(name) is not None:
                row[name] = self.again(column, name, template)
        if row.get("in_splits") or row.get("out_splits"):
            for splits, count in (("in_splits", "in_count"), ("out_splits", "out_count")):
                if row.get(splits):
                    unit, middle = self.take(7), self.take(7)
                    row[splits] = [self.take(8, middle) * unit % MODULUS for _ in row[splits]]
                if row[count] is not None:
                    row[count] = self.take(7, sum(row.get(splits) or []))
        if event == "done":
            self.last["slot", slot] = self.now
            if row.get("done_ns") is not None:
                row["done_ns"] = self.last["slot", slot] = (self.now - self.again(9, "ago", template)) % MODULUS
        elif event == "waited" and row.get("reached_ns") is not None:
            row["reached_ns"] = self.take(13, self.last["slot", slot] - row["stalled_ns"])
        elif event == "reached":
            place = self.again(14, "place")
            row["call_ns"] = self.take(15, self.marks[place] if place < len(self.marks) else self.now)
            row["lag_ns"] = self.take(16, max(self.last["reached"] - row["call_ns"], 0))
            self.last["reached"] = (row["call_ns"] + row["lag_ns"]) % MODULUS
        elif event in ("event_record", "stream_wait", "step"):
            self.marks.append(self.now)


def unpacked(path: Path) -> bytes:
    """A file's bytes and, if it is a trace file, all that its blocks unpack to, for a search of its texts."""
    data = path.read_bytes()
    if not data.startswith(b"\x92\xa9commtrace"):
        return data
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    arrays = [array for tag, *fields in unpacker if tag in ("chunk", "stack", "leans", "start") for array in fields[-1]]
    return data + b"".join(zstandard.decompress(array[3]) for array in arrays if array[0] == BLOCK)

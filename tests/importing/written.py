"""Writes torch's files as it does on NCCL, for what a real job on this machine cannot show."""

import json
import pickle
from collections import Counter


class Dump:
    """One rank's Flight Recorder. A group is named by its place in `groups`."""

    def __init__(self, rank, groups, library="nccl"):
        self.rank, self.groups, self.library, self.entries = rank, groups, library, []
        self.counts, self.enqueued, self.completed = Counter(), {}, {}

    def collective(self, name="all_reduce", count=8, *, group=0, done=True, out=None, dtype="Float"):
        self.counts[group, False] += 1
        self._enter(name, group, False, done, [[count]], [[count if out is None else out]], dtype)

    def messages(self, *messages, group=0, done=True, batch=True):
        """Each is ("send" or "recv", the peer's rank, elements)."""
        # The newer backends number each member of a batch, and write no closing entry.
        batch = batch and self.library == "nccl"
        self.counts[group, True] += batch
        for kind, peer, count in messages:
            self.counts[group, True] += not batch
            own, other = map(self.groups[group].index, (self.rank, peer))
            name = f"{kind} {own}{'->' if kind == 'send' else '<-'}{other}"
            self._enter(name, group, True, None if batch else done, [[count]], [[count]], "Float")
        if batch:
            self._enter("coalesced", group, True, done, [], [], "Float")

    def _enter(self, name, group, is_p2p, done, inputs, outputs, dtype):
        """`done` is None for the member of a batch, which has no state."""
        self.entries.append(
            {
                "frames": [{"name": "step", "filename": "/job/train.py", "line": 40 + is_p2p}],
                "record_id": len(self.entries),
                "pg_id": group,
                "process_group": (str(group), "undefined" if group else "default_pg"),
                "collective_seq_id": self.counts[group, False],
                "p2p_seq_id": self.counts[group, True],
                "profiling_name": f"{self.library}:{name}",
                "time_created_ns": 1_700_000_000_000_000_000 + 1000 * len(self.entries),
                "input_sizes": inputs,
                "input_dtypes": [dtype] * len(inputs),
                "output_sizes": outputs,
                "output_dtypes": [dtype] * len(outputs),
                "state": "completed" if done else "scheduled",
                "time_discovered_completed_ns": None,
                "retired": bool(done),
                "is_p2p": is_p2p,
            }
        )
        if done is not None:
            self.enqueued[group] = self.counts[group, is_p2p]
        if done:
            self.completed[group] = self.counts[group, is_p2p]

    def content(self, ring=None, only_active=False):
        entries = self.entries[-ring:] if ring else self.entries
        return {
            "version": "2.10",
            "pg_config": {
                str(group): {"name": str(group), "desc": "undefined" if group else "default_pg", "ranks": str(ranks)}
                for group, ranks in enumerate(self.groups)
                if group in self.enqueued
            },
            "pg_status": {
                str(group): {
                    "last_enqueued_collective": last,
                    "last_completed_collective": self.completed.get(group, -1),
                }
                for group, last in self.enqueued.items()
            },
            "entries": [entry for entry in entries if not (only_active and entry["state"] == "completed")],
        }


def dumps(world=4, *groups, library="nccl"):
    return [Dump(rank, [list(range(world)), *groups], library) for rank in range(world)]


def save(folder, dumps, name="trace_{}", **options):
    """As pickles, or as JSON if the name ends so."""
    for dump in dumps:
        path, content = folder / name.format(dump.rank), dump.content(**options)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(json.dumps(content, indent=1).encode() if name.endswith(".json") else pickle.dumps(content, 2))
    return folder


def hang(culprit=2):
    """Three all-reduces, and a fourth to which one of four ranks never comes."""
    ranks = dumps()
    for dump in ranks:
        for count in (1, 2, 3):
            dump.collective(count=count)
        if dump.rank != culprit:
            dump.collective(count=4, done=False)
    return ranks


def profile(path, rank, world, counts, step=None):
    """A profiler's trace from before torch named groups: an all-reduce and a wait for each count."""

    def event(name, start, length, **args):
        return {"ph": "X", "cat": "cpu_op", "name": name, "pid": 7, "tid": 7, "ts": start, "dur": length, "args": args}

    events = [event(f"ProfilerStep#{step}", 1, 100 * len(counts) + 99)] if step is not None else []
    for start, count in zip(range(100, 10**6, 100), counts, strict=False):
        tensor = {"Input Dims": [[count]], "Input type": ["float"]}
        events.append(event("c10d::allreduce_", start, 30))
        events.append(event("record_param_comms", start + 1, 20, **tensor))
        events.append(event("nccl:all_reduce", start + 2, 10, **tensor))
        events.append(event("record_param_comms", start + 50, 1))
    config = [{"pg_name": "0", "backend_config": "cuda:nccl", "pg_size": world, "ranks": list(range(world))}]
    info = {"backend": "nccl", "rank": rank, "world_size": world, "pg_config": config}
    path.write_text(json.dumps({"distributedInfo": info, "traceEvents": events[::-1]}, indent=1))
    return path


def first_execution_trace(path, rank, rows):
    """Schema 1.0.1, which has no world size: a wait from before the window, an all-to-all, and the wait for that."""

    def node(id, parent, name, inputs, types):
        return {"name": name, "id": id, "parent": parent, "tid": 1, "inputs": inputs, "input_types": types}

    sent, received = rows[rank], [row[rank] for row in rows]
    ours, theirs = ([1, 2, 0, 2 * sum(side), 2, "cuda:0"] for side in (sent, received))
    tensor, record = "Tensor(c10::Half)", ["Int", "Int", "Int", "String", "GenericList[Int]", "GenericList[Int]"]
    call = [theirs, ours, "<Object>", received, sent, -1], [tensor, tensor, "Object", *record[-2:], "Int"]
    nodes = [
        node(3, 2, "record_param_comms", [6, 0, rank, "wait", [], []], record),
        node(6, 5, "nccl:all_to_all", [ours], [tensor]),
        node(
            5, 4, "record_param_comms", [ours, 7, 9000 + rank, rank, "all_to_allv", sent, received], [tensor, *record]
        ),
        node(4, 2, "c10d::alltoall_base_", *call),
        node(7, 2, "record_param_comms", [7, 0, rank, "wait", [], []], record),
    ]
    path.write_text(json.dumps({"schema": "1.0.1", "pid": 1, "nodes": nodes}))

"""Writes a generated trace's collectives as the dumps that torch's Flight Recorder would have made of them on NCCL."""

import itertools
import json
import pickle
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]
NAMES = {"all_gather": "_all_gather_base", "reduce_scatter": "_reduce_scatter_base"}


def write_dumps(commtrace: str, trace: Path, folder: Path) -> None:
    """One pickle a rank, named `rank_N`."""
    part = folder.with_suffix(".part")
    part.mkdir(exist_ok=True)
    command = [commtrace, "export", str(trace), "--format", "jsonl", "-o", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as export:
        groups: dict[int, Record] = {}
        for rank, records in itertools.groupby(map(json.loads, export.stdout or ()), lambda it: it.get("rank")):
            if rank is None:
                groups |= {record["pg_id"]: record for record in records if record["event"] == "group"}
            else:
                (part / f"rank_{rank}").write_bytes(pickle.dumps(dump(rank, list(records), groups), protocol=2))
    if export.returncode:
        raise subprocess.CalledProcessError(export.returncode, command)
    part.rename(folder)


def dump(rank: int, records: list[Record], groups: dict[int, Record]) -> Record:
    def events(name: str) -> Iterable[Record]:
        return (record for record in records if record["event"] == name)

    # Entries share their stacks, which makes the pickle as small and as quick to load as it can be.
    stacks = {
        stack["id"]: [{"name": it["function"], "filename": it["file"], "line": it["line"]} for it in stack["frames"]]
        for stack in events("stack")
    }
    done = {tuple(record["key"]) for record in events("done")}
    own = [pg_id for pg_id, group in groups.items() if rank in group["ranks"]]
    entries: list[Record] = []
    for op in events("op"):
        seq, _, pg_id = key = tuple(op["key"])
        entries.append(
            {
                "record_id": len(entries),
                "pg_id": own.index(pg_id),
                "process_group": (groups[pg_id]["name"], groups[pg_id]["description"]),
                "collective_seq_id": seq,
                "p2p_seq_id": 0,
                "op_id": seq,
                "profiling_name": "nccl:" + NAMES.get(op["kind"], op["kind"]),
                "time_created_ns": op["t_ns"],
                "input_sizes": [[op["in_count"]]],
                "input_dtypes": ["BFloat16"],
                "output_sizes": [[op["out_count"]]],
                "output_dtypes": ["BFloat16"],
                "state": "completed" if key in done else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": None,
                "retired": key in done,
                "timeout_ms": 600_000,
                "is_p2p": False,
                "frames": stacks[op["stack"]],
            }
        )
    config = {
        group["name"]: {"name": group["name"], "desc": group["description"], "ranks": str(group["ranks"])}
        for group in map(groups.__getitem__, own)
    }
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}

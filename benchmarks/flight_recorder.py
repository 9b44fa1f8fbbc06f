"""Writes a generated trace's ops as the dumps that torch's Flight Recorder would have made of them on NCCL."""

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
    seqs, op_ids = dict.fromkeys(itertools.product(own, (False, True)), 0), dict.fromkeys(own, 0)
    for key, members in itertools.groupby(events("op"), lambda op: tuple(op["key"])):
        (seq, is_p2p, pg_id), ops = key, list(members)
        group, seqs[pg_id, is_p2p] = groups[pg_id], seq
        # The members of a batch never change their state, and an entry that closes the batch does.
        for op in [*ops, ops[-1] | {"kind": "coalesced"}] if is_p2p else ops:
            name, is_member = NAMES.get(op["kind"], op["kind"]), op["kind"] in ("send", "recv")
            counts = [[] if name == "coalesced" else [[op[side]]] for side in ("in_count", "out_count")]
            if is_member:
                arrow = "->" if name == "send" else "<-"
                name += f" {group['ranks'].index(rank)}{arrow}{group['ranks'].index(op['peer'])}"
                counts = [max(counts)] * 2
            op_ids[pg_id] += 1
            entries.append(
                {
                    "record_id": len(entries),
                    "pg_id": own.index(pg_id),
                    "process_group": (group["name"], group["description"]),
                    "collective_seq_id": seqs[pg_id, False],
                    "p2p_seq_id": seqs[pg_id, True],
                    "op_id": op_ids[pg_id],
                    "profiling_name": f"nccl:{name}",
                    "time_created_ns": op["t_ns"],
                    "input_sizes": counts[0],
                    "input_dtypes": ["BFloat16"] * len(counts[0]),
                    "output_sizes": counts[1],
                    "output_dtypes": ["BFloat16"] * len(counts[1]),
                    "state": "completed" if key in done and not is_member else "scheduled",
                    "time_discovered_started_ns": None,
                    "time_discovered_completed_ns": None,
                    "retired": key in done,
                    "timeout_ms": 600_000,
                    "is_p2p": is_p2p,
                    "frames": stacks[op["stack"]],
                }
            )
    config = {
        group["name"]: {"name": group["name"], "desc": group["description"], "ranks": str(group["ranks"])}
        for group in map(groups.__getitem__, own)
    }
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}

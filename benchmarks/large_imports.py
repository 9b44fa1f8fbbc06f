"""The time and memory that `import` and `check` take on one large JSON file of each of torch's formats.

    python benchmarks/large_imports.py [--gigabytes 1] [--only NAME] [--commtrace PATH]

It needs commtrace, and disk for one such file. The exit code is 1 if a command takes 500 MB or more for each GB, or
does not find every op.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from measure import run

MOST_MB_A_GB = 500
WORLD = 8
GROUPS = [{"pg_name": "0", "backend_config": "cuda:nccl", "ranks": [], "group_size": WORLD}]

Items = Iterator[dict[str, Any]]


def elements(seq: int) -> int:
    return 1024 * (1 + seq % 500)


def profiler_events(seq: int, others: int) -> Items:
    """An all-reduce with its kernel and its wait, and some operators with theirs."""

    def event(cat: str, name: str, start: int, length: int, **args: object) -> dict[str, Any]:
        times = {"ts": 1e12 + 1000.0 * seq + start, "dur": length}
        return {"ph": "X", "cat": cat, "name": name, "pid": 7, "tid": 7, **times, "args": {"External id": seq, **args}}

    tensor = {"Input Dims": [[elements(seq)]], "Input type": ["float"]}
    record = {"Process Group Name": "0", "Group size": WORLD, "Rank": 0, "Seq": seq}
    sizes = {"dtype": "Float", "In msg nelems": elements(seq), "Out msg nelems": elements(seq)}
    launch = seq * (others + 1)
    yield event("cpu_op", "c10d::allreduce_", 0, 50)
    yield event("cpu_op", "record_param_comms", 1, 40, **record, **sizes, **{"Collective name": "allreduce"})
    yield event("user_annotation", "nccl:all_reduce", 2, 30, **tensor)
    yield event("cuda_runtime", "cudaLaunchKernel", 3, 5, correlation=launch)
    yield event("kernel", "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 10, 80, correlation=launch, device=0)
    yield event("cpu_op", "record_param_comms", 60, 1, **record, **{"Collective name": "wait"})
    for at in range(1, others + 1):
        yield event("cpu_op", "aten::mm", 100 + 10 * at, 8, **tensor)
        yield event("cuda_runtime", "cudaLaunchKernel", 101 + 10 * at, 5, correlation=launch + at)
        yield event("kernel", "gemm", 105 + 10 * at, 8, correlation=launch + at, device=0)


def execution_nodes(seq: int) -> Items:
    def node(id: int, parent: int, name: str, values: list[object], types: list[str]) -> dict[str, Any]:
        inputs, attributes = {"values": values, "types": types}, [{"name": "tid", "type": "uint64", "value": 1}]
        return {"id": id, "name": name, "ctrl_deps": parent, "inputs": inputs, "attrs": attributes}

    id, tensor, kind = 4 * seq, [seq, seq, 0, elements(seq), 4, "cuda:0"], "Tensor(float)"
    key, key_types = [[seq, False], ["0", "default_pg"], 0], ["Tuple[Int,Bool]", "Tuple[String,String]", "Int"]
    rest, rest_types = [[], [], 0, 1, WORLD], ["String", "GenericList[]", "GenericList[]", "Int", "Int", "Int"]
    yield node(id + 2, id + 1, "nccl:all_reduce", [tensor], [kind])
    yield node(id + 1, id, "record_param_comms", [tensor, *key, "allreduce", *rest], [kind, *key_types, *rest_types])
    yield node(id, 2, "c10d::allreduce_", [[tensor], "<Object>"], [f"GenericList[{kind}]", "Object"])
    yield node(id + 3, 2, "record_param_comms", [*key, "wait", *rest], [*key_types, *rest_types])


def dump_entries(seq: int) -> Items:
    numbers = {"record_id": seq - 1, "pg_id": 0, "collective_seq_id": seq, "p2p_seq_id": 0, "op_id": seq}
    sizes = {f"{side}_sizes": [[elements(seq)]] for side in ("input", "output")}
    dtypes = {f"{side}_dtypes": ["Float"] for side in ("input", "output")}
    state = {"state": "completed", "retired": True, "time_created_ns": 10**18 + 10**6 * seq}
    yield {"process_group": ["0", "default_pg"], "profiling_name": "nccl:all_reduce"} | numbers | sizes | dtypes | state


INFO = {"distributedInfo": {"backend": "nccl", "rank": 0, "world_size": WORLD, "pg_config": GROUPS}}
CONFIG = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(WORLD)))}}
FILES: dict[str, tuple[dict[str, Any], str, Callable[[int], Items]]] = {
    "profiler": (INFO, "traceEvents", lambda seq: profiler_events(seq, 20)),
    "profiler-only-ops": (INFO, "traceEvents", lambda seq: profiler_events(seq, 0)),
    "execution-only-ops": ({"schema": "1.1.1-chakra.0.0.4"}, "nodes", execution_nodes),
    "flight-recorder": ({"version": "2.10", "pg_config": CONFIG}, "entries", dump_entries),
}


def write(path: Path, name: str, size: float) -> int:
    """Returns how many ops the file has."""
    fields, key, items = FILES[name]
    with path.open("w") as file:
        written, ops = file.write(f'{json.dumps(fields)[:-1]}, "{key}": ['), 0
        while written < size:
            ops += 1
            written += file.write(("," if ops > 1 else "") + json.dumps(list(items(ops)))[1:-1] + "\n")
        file.write("]}")
    return ops


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--only", choices=FILES)
    parser.add_argument("--commtrace", default="commtrace")
    args, passed = parser.parse_args(), True
    print("| File | Ops | Command | Seconds | Peak MB |\n|---|---|---|---|---|")
    for name in [args.only] if args.only else FILES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rank0.json"
            ops = write(path, name, args.gigabytes * 1e9)
            for verb, *flags in (["import", "-o", Path(folder) / "trace.msgpack"], ["check"]):
                result = run([args.commtrace, verb, path, *flags], merge_errors=True)
                peak_mb = result.peak_mib * 2**20 / 1e6
                print(f"| {name} | {ops:,} | `{verb}` | {result.seconds:.1f} | {peak_mb:.0f} |", flush=True)
                found = result.status == 0 and re.search(rf"\b{ops} ops", result.output.replace(",", ""))
                if not found:
                    print(result.output, file=sys.stderr)
                passed &= bool(found) and peak_mb < MOST_MB_A_GB * args.gigabytes
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""Writes a rank's profile, Execution Trace or Flight Recorder dump, with torch's fields and layout."""

import json
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

WORLD = 8
OPS_A_STEP = 500
GROUPS = [{"pg_name": "0", "backend_config": "cuda:nccl", "ranks": [], "group_size": WORLD}]
CONFIG = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(WORLD)))}}
DUMP = {"version": "2.10", "pg_config": CONFIG}
KERNEL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, std::array<char*, 3ul> >"
    "(int, at::native::CUDAFunctor_add<float>, std::array<char*, 3ul>)"
)


def elements(seq: int) -> int:
    return 1024 * (1 + seq % OPS_A_STEP)


def profiler_events(rank: int, seq: int, others: int) -> Iterator[str]:
    """An all-reduce with its kernel and its wait, and some operators with theirs."""

    def place(cat: str, start: int) -> str:
        pid, tid = (0, 7) if cat == "kernel" else (4100, 4100)
        return f'"pid": {pid}, "tid": {tid},\n    "ts": {1e12 + 1000 * seq + start + seq * start % 997 / 1000:.3f}'

    def event(cat: str, name: str, start: int, length: int, args: dict[str, object]) -> str:
        fields = json.dumps({"External id": 1000 * seq + start} | args)[1:-1]
        head = f'"ph": "X", "cat": "{cat}", "name": "{name}", {place(cat, start)}, "dur": {length + seq % 7 / 8:.3f}'
        return f'\n  {{\n    {head},\n    "args": {{\n      {fields}\n    }}\n  }}'

    def launch(kernel: str, start: int, length: int) -> Iterator[str]:
        id = 1000 * seq + start
        grid = {"registers per thread": 32, "shared memory": 0, "grid": [seq % 512 + 1, 1, 1], "block": [128, 1, 1]}
        yield event("cuda_runtime", "cudaLaunchKernel", start, 4, {"cbid": 211, "correlation": id})
        yield event("kernel", kernel, start + 6, length, {"device": 0, "stream": 7, "correlation": id, **grid})
        for phase, cat in ("s", "cuda_runtime"), ("f", "kernel"):
            yield f'\n  {{\n    "ph": "{phase}", "id": {id}, {place(cat, start)}, "cat": "ac2g", "name": "ac2g"\n  }}'

    shape = {"Input Dims": [[elements(seq)], []], "Input Strides": [[1], []], "Input type": ["float", "Scalar"]}
    tensor: dict[str, object] = {"Record function id": 0, "Concrete Inputs": ["", "1"], **shape, "Ev Idx": seq}
    record = {"Process Group Name": "0", "Group size": WORLD, "Rank": rank, "Seq": seq}
    sizes = {"dtype": "Float", "In msg nelems": elements(seq), "Out msg nelems": elements(seq)}
    if seq % OPS_A_STEP == 1:
        yield event("user_annotation", f"ProfilerStep#{seq // OPS_A_STEP}", 0, 1000 * OPS_A_STEP - 10, {})
    yield event("cpu_op", "c10d::allreduce_", 1, 50, {})
    yield event("cpu_op", "record_param_comms", 2, 40, {**record, **sizes, "Collective name": "allreduce"})
    yield event("user_annotation", "nccl:all_reduce", 4, 30, tensor)
    yield from launch("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 6, 80)
    yield event("cpu_op", "record_param_comms", 60, 1, {**record, "Collective name": "wait"})
    for start in range(100, 100 + 20 * others, 20):
        yield event("cpu_op", "aten::add", start, 15, tensor)
        yield event("cpu_op", "aten::empty", start + 1, 2, tensor)
        yield from launch(KERNEL, start + 5, 8)


def execution_nodes(seq: int, others: int) -> Iterator[str]:
    def node(id: int, parent: int, name: str, values: list[object], types: list[str]) -> str:
        shapes = [[elements(seq)] if "Tensor" in kind else [] for kind in types]
        inputs = {"values": values, "shapes": shapes, "types": types, "strides": [[1][: len(it)] for it in shapes]}
        outputs = {part: items[:1] if "Tensor" in types[0] else [] for part, items in inputs.items()}
        numbers = {"rf_id": id, "fw_parent": 0, "seq_id": 0, "scope": 0, "tid": 1, "fw_tid": 0}
        attrs = [{"name": name, "type": "uint64", "value": value} for name, value in numbers.items()]
        attrs += [{"name": name, "type": "string", "value": ""} for name in ("op_schema", "kernel_file")]
        fields = {"id": id, "name": name, "ctrl_deps": parent, "inputs": inputs, "outputs": outputs, "attrs": attrs}
        return "\n" + json.dumps(fields)

    id, tensor, kind = (4 + others) * seq, [seq, seq, 0, elements(seq), 4, "cuda:0"], "Tensor(float)"
    key, key_types = [[seq, False], ["0", "default_pg"], 0], ["Tuple[Int,Bool]", "Tuple[String,String]", "Int"]
    rest, rest_types = [[], [], 0, 1, WORLD], ["String", "GenericList[]", "GenericList[]", "Int", "Int", "Int"]
    yield node(id + 2, id + 1, "nccl:all_reduce", [tensor], [kind])
    yield node(id + 1, id, "record_param_comms", [tensor, *key, "allreduce", *rest], [kind, *key_types, *rest_types])
    yield node(id, 2, "c10d::allreduce_", [[tensor], "<Object>"], [f"GenericList[{kind}]", "Object"])
    yield node(id + 3, 2, "record_param_comms", [*key, "wait", *rest], [*key_types, *rest_types])
    for at in range(4, 4 + others):
        yield node(id + at, 2, "aten::add", [tensor, tensor, 1], [kind, kind, "Int"])


def dump_entry(seq: int) -> dict[str, Any]:
    numbers = {"record_id": seq - 1, "pg_id": 0, "collective_seq_id": seq, "p2p_seq_id": 0, "op_id": seq}
    sizes = {"input_sizes": [[elements(seq)]], "output_sizes": [[elements(seq)]]}
    dtypes = {"input_dtypes": ["Float"], "output_dtypes": ["Float"]}
    state = {"state": "completed", "retired": True, "time_created_ns": 10**18 + 10**6 * seq}
    return (
        {"process_group": ["0", "default_pg"], "profiling_name": "nccl:all_reduce"} | numbers | sizes | dtypes | state
    )


def write_json(path: Path, size: float, fields: dict[str, Any], key: str, items: Callable[[int], Iterator[str]]) -> int:
    """Each writer stops at about `size` bytes, and returns how many ops the file has."""
    with path.open("w") as file:
        # HolisticTraceAnalysis looks for the rank line by line.
        written, ops = file.write(f'{json.dumps(fields, indent=1)[:-1]}, "{key}": ['), 0
        while written < size:
            ops += 1
            written += file.write(("," if ops > 1 else "") + ",".join(items(ops)))
        file.write("]}")
    return ops


def write_profile(path: Path, rank: int, size: float, others: int) -> int:
    info = {"backend": "nccl", "rank": rank, "world_size": WORLD, "pg_config": GROUPS}
    return write_json(
        path, size, {"distributedInfo": info}, "traceEvents", lambda seq: profiler_events(rank, seq, others)
    )


def write_execution_trace(path: Path, rank: int, size: float, others: int) -> int:
    return write_json(path, size, {"schema": "1.1.1-chakra.0.0.4"}, "nodes", lambda seq: execution_nodes(seq, others))


def write_json_dump(path: Path, rank: int, size: float) -> int:
    return write_json(path, size, DUMP, "entries", lambda seq: iter([json.dumps(dump_entry(seq))]))


def write_pickled_dump(path: Path, rank: int, size: float) -> int:
    """As in torch's pickles, each entry has a list of frames of its own, and the frames in it are shared."""
    frames = [{"name": f"forward{at}", "filename": f"/job/models/part{at}.py", "line": 10 * at} for at in range(80)]
    entries = [dump_entry(seq) | {"frames": frames[seq % 50 :][:30]} for seq in range(1, int(size / 250))]
    path.write_bytes(pickle.dumps(DUMP | {"entries": entries}, protocol=2))
    return len(entries)

"""`--redact` leaves no trace of a secret that is planted in every text of the format."""

import itertools
import json
import re
from pathlib import Path

import pytest

from programs import records
from samples import hung
from spec_reader import unpacked
from support import run

SCHEMAS = Path(__file__).parents[2] / "schemas"
SCHEMA = json.loads((SCHEMAS / "trace.schema.json").read_text())
FIELDS = {record["properties"]["event"]["const"]: record for record in SCHEMA["oneOf"]}
# Each hides a secret behind something that is kept elsewhere.
DISGUISES = [
    "{}",
    "/home/{}/torch/train.py",
    "/home/torch/{}/distributed/fsdp/a.py",
    "2.11.0+{}",
    "NCCL_{}",
    "mesh_dp_{}",
    "RuntimeError: NCCL timed out on {}",
    "its shard is stale: {}",
]
SECRET, PID, ADDRESS = "wombat", 3141592, "10.11.12.13"


def planted(schema, value, secret):
    """The value, with a secret in each text that its schema has room for."""
    schema = SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    types = schema.get("type", [])
    if "string" in types and not {"enum", "const", "oneOf"} & set(schema):
        return secret()
    if "additionalProperties" in schema and "properties" not in schema:
        return {name: secret() for name in [*(value or ()), secret()]}
    if "properties" in schema and value is not None:
        fields = {name: planted(field, value.get(name), secret) for name, field in schema["properties"].items()}
        return {name: field for name, field in fields.items() if field is not None or name in value}
    if "items" in schema and isinstance(value, list):
        return [planted(schema["items"], item, secret) for item in value]
    return value


def plant(lines, path, disguise="{}"):
    numbers, found = itertools.count(), []
    for line in lines:
        line = planted(FIELDS[line["event"]], line, lambda: disguise.format(f"{SECRET}{next(numbers)}"))
        if "stack" in line:
            line.pop("site", None)
        if line["event"] == "process":
            line |= {"pid": PID, "settings": line["settings"] | {"NCCL_COMM_ID": ADDRESS, "NCCL_PROTO": ADDRESS}}
        found.append(line)
    path.write_text("".join(json.dumps(line) + "\n" for line in found))
    return path


def leaks(path):
    data = b"".join(unpacked(file) for file in (path.iterdir() if path.is_dir() else [path]))
    assert data
    return re.findall(f".{{0,40}}(?:{SECRET}|{PID}|{re.escape(ADDRESS)})".encode(), data, re.I)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_no_field_of_any_record_keeps_one(tmp_path, disguise):
    # The golden trace has every type of record that holds a text.
    trace = plant(records(SCHEMAS / "golden/v1.msgpack"), tmp_path / "trace.jsonl", disguise)
    run(["commtrace", "export", trace, "--format", "jsonl", "--redact", "-o", tmp_path / "shared.jsonl"])
    assert len(leaks(trace)) > 60
    assert leaks(tmp_path / "shared.jsonl") == []
    assert [it["event"] for it in records(tmp_path / "shared.jsonl")] == [it["event"] for it in records(trace)]


@pytest.mark.parametrize(
    "command",
    [
        *(f"export --format {name}" for name in ("jsonl", "msgpack", "perfetto", "execution-trace", "pytorch")),
        "merge",
        "merge --last 2",
        "minimize",
    ],
)
def test_no_output_keeps_one(tmp_path, command):
    program = hung()
    program.lines.insert(0, {"event": "run", "world_size": 4})
    trace = plant(program.lines, tmp_path / "trace.jsonl")
    # Ops that differ in their names would not meet.
    trace.write_text(re.sub(rf'(?<="event": "op")(.*), "name": "{SECRET}\d+"', r"\1", trace.read_text()))
    run(["commtrace", *command.split(), trace, "-o", tmp_path / "whole"])
    run(["commtrace", *command.split(), trace, "--redact", "-o", tmp_path / "shared"])
    assert leaks(tmp_path / "whole")
    assert leaks(tmp_path / "shared") == []

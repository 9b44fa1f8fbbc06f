"""The exit codes stay, and so do the fields of each verb's JSON that the manual shows."""

import json
import re

import pytest

from compatibility.pins import REPOSITORY, assert_pinned, shown_in
from meshes import mesh_job
from programs import Program
from runs import Call, steady
from samples import healthy, hung
from support import run

# The keys of these objects come from the trace.
MAPS = ("ops", "labels", "versions", "options", "settings")
TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "list", dict: "object"}
# The pages that describe each verb's JSON.
PAGES = {
    "show": "commands replay time custom-ops",
    "check": "hangs",
    "why": "why",
    "minimize": "hangs",
    "replay": "replay soak hangs rescaling time clusters torch custom-ops",
    "compare": "comparing time custom-ops",
    "doctor": "commands",
    "watch": "watch hangs",
}
CPU = "--backend cpu --pace none"
REPORTS = [
    ("show healthy.jsonl --by-op", 0),
    ("show rich.jsonl", 0),
    ("show died.jsonl", 0),
    ("show custom.jsonl", 0),
    ("check healthy.jsonl", 0),
    ("check hung.jsonl", 3),
    ("check died.jsonl", 3),
    ("why rich.jsonl", 0),
    ("minimize hung.jsonl -o small.msgpack", 0),
    (f"replay rich.jsonl {CPU} --verify", 0),
    (f"replay custom.jsonl {CPU}", 0),
    (f"replay mesh.jsonl {CPU} --ranks 4", 0),
    (f"replay hung.jsonl {CPU} --hang-timeout 1", 3),
    (f"replay healthy.jsonl {CPU} --soak 40 --seed 1 --steps 0..2 --test-fault flip:30:1:0:3", 3),
    ("compare healthy.jsonl healthy.jsonl", 0),
    ("compare healthy.jsonl slower.jsonl", 4),
    ("compare healthy.jsonl rich.jsonl --bandwidth-threshold 10 --memory-threshold 10 --strict", 4),
    ("doctor --python /dev/null --nccl /dev/null", 0),
    ("watch shards", 0),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    rich = steady(
        Call(mib=2, compute_ms=1, transfer_ms=9, late_ms={1: 5}),
        Call(site="train.py:20", mib=1, compute_ms=1, transfer_ms=1, group=1),
        ranks=4,
        groups=[{"ranks": [0, 1], "name": "1", "description": "mesh_tp", "options": {"max_ctas": "4"}}],
        run={"labels": {"model": "tiny"}},
        process={"hook": "native", "versions": {"nccl": "2.28.9"}, "settings": {"NCCL_ALGO": "Ring"}, "library": "/a"},
    )
    died, custom = Program(2), Program(2)
    died.op(0, "all_reduce", 4, site="train.py:1")
    died.add("end", rank=0, state="stalled")
    frames = [{"file": "train.py", "line": 2, "function": "step"}]
    died.add("end", rank=1, state="died", signal=6, exit_code=1, exception="ValueError", traceback=frames, reason="?")
    custom.everywhere("custom", 8, name="dispatch", like="all_to_all")
    traces = {"healthy": healthy(), "slower": healthy(compute_ms=9), "hung": hung(), "mesh": mesh_job(dp=2)}
    for name, program in (traces | {"rich": rich, "died": died, "custom": custom}).items():
        program.save(folder, f"{name}.jsonl")
    (folder / "shards").symlink_to(REPOSITORY / "schemas/golden/v1-shards")
    return folder


def fields(path, value):
    """Each field's path and type. A null says only that the field is there."""
    yield path, ""
    # What doctor finds, and so which of its fields are null, depends on the machine.
    if value is not None and not path.startswith("doctor.checks[]."):
        yield path, f": {TYPES[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    elif isinstance(value, dict) and path.rpartition(".")[2] not in MAPS:
        for name, item in value.items():
            yield from fields(f"{path}.{name}", item)


def test_the_pinned_json_fields_are_there(folder):
    found = {}
    for line, status in REPORTS:
        verb, *arguments = line.split()
        result = run(["commtrace", verb, *arguments, "--json"], status=status, cwd=folder)
        shown = shown_in(*(f"docs/{page}.md" for page in PAGES[verb].split()))
        objects = map(json.loads, result.stdout.splitlines() if verb == "watch" else [result.stdout])
        for path, kind in (field for report in objects for field in fields(verb, report)):
            found[path + kind] = shown.issuperset(re.findall(r"\.(\w+)", path))
    assert_pinned("json.txt", found)


def test_every_verb_with_json_is_pinned():
    verbs = run(["commtrace", "--help"]).stdout.partition("Commands:")[2].partition("Options:")[0]
    names = [line.split()[0] for line in verbs.splitlines() if line[2:3].isalpha() and line.split()[0] != "help"]
    reporting = {name for name in names if "      --json" in run(["commtrace", name, "--help"]).stdout}
    assert reporting == {line.split()[0] for line, _ in REPORTS}


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("check nothing.msgpack", 1),
        ("export healthy.jsonl --format jsonl -o hung.jsonl", 1),
        ("minimize healthy.jsonl -o none.msgpack", 1),
        (f"replay healthy.jsonl {CPU} --strict --ranks 0", 2),
        ("check", 2),
        ("chekc healthy.jsonl", 2),
        ("compare healthy.jsonl hung.jsonl", 3),
        ("dashboard hung.jsonl -o hung.html", 0),
    ],
)
def test_the_other_exit_codes(folder, line, status):
    run(["commtrace", *line.split()], status=status, cwd=folder)

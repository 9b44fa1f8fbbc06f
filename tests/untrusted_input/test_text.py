"""Text in every string field of a trace stays text in the output of every verb.

The page's own test, in a browser, is in tests/dashboard, and the feeds' consumers read theirs in tests/compare.
"""

import ast
import json
import pickle
import re
import unicodedata
from pathlib import Path

import pytest

from programs import records
from runs import Call, steady
from support import run

SCHEMA = json.loads((Path(__file__).parents[2] / "schemas/trace.schema.json").read_text())
BIDI = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u2028\u2029"
HOSTILE = f"planted\x1b[2J\x1b]0;title\x07\x9b1m\x7f\b\t\0\x85{BIDI}\r\nforged = '''\"\"\"<script>\\"
FEEDS = ("markdown", "junit", "bencher", "github-benchmark", "prometheus")


def planted(field):
    """A value for a field of the schema with the text wherever it takes any, or None if it takes none."""
    field = field.get("anyOf", [field])[0]
    field = SCHEMA["$defs"][field["$ref"].split("/")[-1]] if "$ref" in field else field
    kind = field.get("type", "")
    if "enum" in field or "const" in field:
        return None
    if "string" in kind:
        return HOSTILE
    if "items" in field:
        return (item := planted(field["items"])) and [item]
    if field.get("additionalProperties"):
        return dict.fromkeys([HOSTILE, "torch", "nccl", "NCCL_ALGO", "COMMTRACE_TORCH_BACKEND"], HOSTILE)
    values = {name: planted(inner) for name, inner in field.get("properties", {}).items()}
    return {name: value for name, value in values.items() if value} or None


TEXTS = {record["properties"]["event"]["const"]: planted(record) or {} for record in SCHEMA["oneOf"]}


def job(transfer_ms, ending=None):
    """Three ranks, of which the last may end the job badly. Every record has all the texts that it can have."""
    calls = Call(transfer_ms=transfer_ms, mib=1, compute_ms=1), Call(transfer_ms=1, mib=1, compute_ms=1, group=1)
    program = steady(*calls, steps=6, ranks=3, groups=[{"ranks": [0, 1]}], run={"attempt": 1})
    for rank in program.ranks:
        program.add("note", rank=rank)
        program.add("thread", rank=rank, id=0)
        program.op(rank, "custom", 8, like="all_reduce")
        program.op(rank, "custom", 8)
        if ending == "disagrees":
            program.op(rank, "custom", 8 + rank // 2, like="all_reduce")
        elif ending and rank < 2:
            program.op(rank, "all_reduce", 8)
        if ending:
            program.add("stall", rank=rank, since_ns=1)
            program.add(*["lost"] * (ending == "lost" and rank == 2) or ["return"], rank=rank)
            program.add("end", rank=rank, state="died" if (ending, rank) == ("died", 2) else "stalled")
    program.lines = [line | TEXTS[line["event"]] for line in program.lines]
    for line in program.lines:
        # Each of these would keep the run from being measured or checked, and so hide its other texts.
        for name in {"run": ("failure", "imported_from")}.get(line["event"], ()) if ending != "lost" else ():
            del line[name]
        # Two runs that differ have more to say of each other.
        line |= {
            name: f"{HOSTILE}{transfer_ms}" for name in ("host", "library", "site") if name in TEXTS[line["event"]]
        }
    program.lines[-1][HOSTILE] = "a field that is not known"
    return program


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    jobs = {"base": job(2), "slow": job(8)} | {it: job(2, it) for it in ("died", "stalled", "disagrees", "lost")}
    return {name: program.save(folder, f"{name}.jsonl") for name, program in jobs.items()}


def assert_text(output):
    assert [c for c in output if c != "\n" and (unicodedata.category(c) == "Cc" or c in BIDI)] == []
    assert not re.search(r"^\W*forged", output, re.MULTILINE), output


def output_of(*command):
    result = run(["commtrace", *command], status=None)
    assert result.returncode in (0, 1, 3, 4), result.stderr
    assert_text(result.stdout)
    assert_text(result.stderr)
    return result


def test_the_text_is_planted_in_nested_fields_too():
    assert TEXTS["stall"]["threads"][0]["frames"][0]["function"] == TEXTS["process"]["settings"][HOSTILE] == HOSTILE


@pytest.mark.parametrize("name", ["base", "died", "stalled", "disagrees", "lost"])
def test_reports(traces, name, tmp_path):
    trace, out = traces[name], ["-o", tmp_path / "out", "--force"]
    replay = ["replay", trace, "--backend", "cpu", "--allow-skips", "--hang-timeout", 5]
    reports = [["show", trace, "--by-step", "--by-op"], ["check", trace], replay, ["compare", traces["slow"], trace]]
    for command in reports:
        text, as_json = output_of(*command), output_of(*command, "--json")
        assert "planted" in text.stdout + text.stderr
        assert text.stdout, text.stderr
        assert json.loads(as_json.stdout)
    output_of("check", trace, "--hosts")
    output_of("minimize", trace, *out)
    output_of("minimize", trace, *out, "--json")
    for verb in ("merge", "import", "dashboard"):
        assert output_of(verb, trace, *out).returncode == 0
    assert "planted" not in (tmp_path / "out").read_text()


def test_json_keeps_the_text(traces):
    assert_text(run(["commtrace", "export", traces["died"], "--format", "jsonl", "-o", "-"]).stdout)
    assert {note["text"] for note in records(traces["died"], "note")} == {HOSTILE}
    (finding, *_) = json.loads(output_of("check", traces["died"], "--json").stdout)["findings"]
    assert "planted" in finding["message"]


@pytest.mark.parametrize("feed", FEEDS)
def test_feeds(traces, feed):
    assert output_of("compare", traces["base"], traces["slow"], f"--{feed}", "-").stdout


@pytest.mark.parametrize("name", ["base", "stalled"])
def test_a_script_has_the_text_only_in_comments(traces, name):
    script = output_of("export", traces[name], "--format", "pytorch", "-o", "-").stdout
    code = ast.unparse(ast.parse(script))
    assert "planted" in script
    assert "planted" not in code
    assert "forged" not in code


def test_other_exports(traces, tmp_path):
    output_of("export", traces["base"], "--format", "perfetto", "-o", tmp_path / "timeline")
    output_of("export", traces["base"], "--format", "execution-trace", "-o", tmp_path / "folder")
    text = (tmp_path / "folder/rank-0.json").read_text()
    assert_text(text)
    assert json.dumps(HOSTILE) in json.dumps(json.loads(text))


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"event": HOSTILE}),
        json.dumps({"event": "op", "rank": 0, "key": [1, False, 0], "kind": HOSTILE}),
        json.dumps({"event": "run", "world_size": 1, "labels": {HOSTILE: 1}}),
        HOSTILE,
    ],
    ids=["event", "word", "key", "no trace"],
)
def test_errors(tmp_path, content):
    (tmp_path / "trace").write_text(content)
    result = output_of("check", tmp_path / "trace")
    assert (result.returncode, "planted" in result.stderr) == (1, True)


@pytest.mark.parametrize("has_dumps", [True, False])
def test_the_names_of_files(tmp_path, has_dumps):
    name = HOSTILE.replace("\0", "")
    (tmp_path / f"{name}.log").write_text("no dump")
    for copy in "ab" if has_dumps else "":
        (tmp_path / f"{name}{copy}").write_bytes(pickle.dumps({"version": "2.10", "entries": [], "pg_config": {}}, 2))
    assert "planted" in output_of("check", tmp_path).stderr

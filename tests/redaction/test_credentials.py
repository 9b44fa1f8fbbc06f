"""Without any option, no credential reaches a trace, nor anything that is made of a trace that holds some."""

import base64
import gzip
import json
import re
import sys

import pytest

import commtrace
from programs import records
from runs import Call, compare, steady
from spec_reader import unpacked
from support import run

SECRET, WITHHELD = "hunter2", "<withheld>"
URL = f"https://ann:{SECRET}@store.example/data"
SETTINGS = {"NCCL_X_PASS": SECRET, "NCCL_SOCKET_MAGIC": SECRET, "NCCL_TOPO_FILE": URL, "NCCL_ALGO": "Ring"}
KEPT = {
    "NCCL_X_PASS": WITHHELD,
    "NCCL_SOCKET_MAGIC": WITHHELD,
    "NCCL_TOPO_FILE": f"https://{WITHHELD}@store.example/data",
    "NCCL_ALGO": "Ring",
}
COMMIT = "3f9a0c71be" * 4
FEEDS = ("markdown", "junit", "bencher", "github-benchmark", "prometheus")
JOB = """
import os, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
raise ConnectionError(f"cannot reach {os.environ['NCCL_TOPO_FILE']}")
"""


def page_data(path):
    blocks = re.findall(r'<script type="application/gzip" id="[^"]+">([^<]+)</script>', path.read_text())
    return "".join(gzip.decompress(base64.b64decode(block)).decode() for block in blocks)


def stored(folder, name, *, transfer_ms=1, dies=False, settings=SETTINGS):
    """A trace that holds credentials wherever a writer could have put them."""
    labels = {"api_key": SECRET, "data": URL, "commit": COMMIT}
    call = Call(site="wombat.py:7", mib=1, compute_ms=1, transfer_ms=transfer_ms)
    program = steady(call, run={"labels": labels}, process={"settings": settings})
    program.add("note", rank=0, text=f"no answer from {URL}")
    if dies:
        program.add("end", rank=1, state="died", exception=f"OSError: {URL}", traceback=[{"file": URL, "line": 1}])
    run(["commtrace", "merge", program.save(folder), "-o", folder / name])
    assert SECRET.encode() in unpacked(folder / name)
    return folder / name


def test_the_recorder_keeps_none(tmp_path):
    labels = ["--label", f"api_key={SECRET}", "--label", f"commit={COMMIT}"]
    run(["commtrace", "record", "-o", tmp_path / "trace", *labels, "--", sys.executable, "-c", JOB], SETTINGS, status=1)
    assert SECRET.encode() not in unpacked(tmp_path / "trace")
    trace = commtrace.load(tmp_path / "trace")
    (rank,) = trace.ranks
    assert trace.labels == {"api_key": WITHHELD, "commit": COMMIT}
    assert rank.events("process")[0]["settings"].items() >= KEPT.items()
    assert rank.end.exception == f"ConnectionError: cannot reach {KEPT['NCCL_TOPO_FILE']}"


@pytest.mark.parametrize("dies", [False, True])
def test_no_report_of_a_stored_trace_has_one(tmp_path, dies):
    base, new, out = stored(tmp_path, "base"), stored(tmp_path, "new", transfer_ms=3, dies=dies), tmp_path / "out"
    out.mkdir()
    feeds = [word for feed in FEEDS for word in (f"--{feed}", out / feed)]
    reports = [["show", new], ["check", new], ["compare", base, new, "--force", *feeds]]
    for command in (it for report in reports for it in (report, [*report, "--json"])):
        result = run(["commtrace", *command], status=None)
        assert "store.example" in result.stdout + result.stderr, command
        assert SECRET not in result.stdout + result.stderr, command
    for name in ("perfetto", "pytorch"):
        run(["commtrace", "export", new, "--format", name, "-o", out / name])
    assert {path.name: SECRET.encode() in path.read_bytes() for path in out.iterdir()} == dict.fromkeys(
        (*FEEDS, "perfetto", "pytorch"), False
    )
    run(["commtrace", "dashboard", base, new, "-o", tmp_path / "page"])
    data = page_data(tmp_path / "page")
    assert [text in data for text in (SECRET, "NCCL_X_PASS", "store.example", COMMIT)] == [False, True, True, True]


def test_a_replays_own_trace_has_none(tmp_path):
    run(["replay", stored(tmp_path, "job"), "--backend", "cpu", "--pace", "none", "-o", tmp_path / "replayed"])
    assert SECRET.encode() not in unpacked(tmp_path / "replayed")
    assert records(tmp_path / "replayed", "run")[0]["labels"]["commit"] == COMMIT


def test_compare_tells_of_an_unknown_variable_only_whether_it_was_set(tmp_path):
    base = stored(tmp_path, "base", settings={"NCCL_X_PASS": "one"})
    new = stored(tmp_path, "new", settings={"NCCL_X_PASS": "two", "NCCL_Y": "three"})
    assert compare(base, new, status=0)["differences"] == [{"what": "NCCL_Y", "base": None, "new": WITHHELD}]


def test_a_redacted_dashboard_tells_nothing_of_whose_runs_it_shows(tmp_path):
    folder = tmp_path / "wombats"
    folder.mkdir()
    traces = [stored(folder, f"wombat{at}", transfer_ms=1 + at, dies=at == 2) for at in range(3)]
    private = ("wombat", "node0", "store.example", COMMIT, "NCCL_X_PASS")
    for options, is_shown in (([], True), (["--redact"], False)):
        run(["commtrace", "dashboard", *traces, *options, "-o", tmp_path / "page", "--force"])
        data = page_data(tmp_path / "page")
        assert [text in data for text in private] == [is_shown] * len(private)
        assert all(text in data for text in ("rank_died", "regression", "NCCL_ALGO"))
    assert [it["name"] for it in json.JSONDecoder().raw_decode(data)[0]["runs"]] == ["run1", "run2", "run3"]


def test_redaction_keeps_the_switches_that_bear_on_a_diagnosis(tmp_path):
    switches = {
        "NCCL_CUMEM_ENABLE": "0",
        "NCCL_RUNTIME_CONNECT": "0",
        "TORCH_NCCL_RANKS_PER_ROOT": "128",
        "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
        "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
        "TORCH_DISTRIBUTED_USE_TORCHCOMMS": "true",
    }
    trace = stored(
        tmp_path, "trace", settings=switches | {"TORCH_FR_DUMP_TEMP_FILE": "/wombat", "TORCH_NCCL_PIN": "42"}
    )
    run(["commtrace", "merge", trace, "--redact", "-o", tmp_path / "shared"])
    assert [it["settings"] for it in records(tmp_path / "shared", "process")] == [switches] * 2

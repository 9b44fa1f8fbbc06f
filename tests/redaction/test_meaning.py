"""A redacted trace is checked, shown and replayed as its original is."""

import socket
import sys
from pathlib import Path

import pytest

from diagnoses import check, forked
from importing.written import hang, save
from meshes import mesh_job
from programs import Program, records, replay, show
from runs import Call, steady
from spec_reader import unpacked
from support import JOBS, run

REPOSITORY = Path(__file__).parents[2]


def redacted(trace, folder, name="shared.msgpack"):
    run(["commtrace", "export", trace, "--format", "msgpack", "--redact", "-o", folder / name])
    return folder / name


def meaning(trace):
    diagnosis = check(trace)
    line = lambda site: site and site.rpartition(":")[2]  # noqa: E731
    findings = [
        (it["kind"], it["severity"], it["culprits"], it["key"], line(it["site"])) for it in diagnosis["findings"]
    ]
    return findings, diagnosis["ops"], diagnosis["ops_before"], diagnosis["finished"], len(diagnosis["notes"])


def replayed(trace, *options):
    result = replay(trace, "cpu", "--pace", "none", *options)
    return {name: result[name] for name in ("status", "ops_replayed", "ops_skipped", "waits_matched", "assumptions")}


def test_a_real_job_that_raises(tmp_path):
    trace = tmp_path / "trace.msgpack"
    job = forked("more_faults.py", "raises", "--backend", "gloo")
    run(["commtrace", "record", "-o", trace, "--label", "owner=wombat", "--", *job], status=1)
    shared = redacted(trace, tmp_path)
    assert meaning(shared) == meaning(trace)
    assert check(shared)["findings"][0]["kind"] == "rank_died"
    for secret in ("wombat", str(JOBS), sys.prefix, "faults.py"):
        assert (secret.encode() in unpacked(trace), secret.encode() in unpacked(shared)) == (True, False), secret
    assert [rank["host"] for rank in show(trace)["ranks"]] == [socket.gethostname()] * 4
    assert [rank["host"] for rank in show(shared)["ranks"]] == ["host1"] * 4


def test_a_real_fsdp_job_is_shown_replayed_and_rescaled_alike(tmp_path):
    trace = REPOSITORY / "examples/fsdp-8-ranks.msgpack"
    shared = redacted(trace, tmp_path)
    assert all(show(shared)[name] == show(trace)[name] for name in ("steps", "step_ms", "groups", "op_table"))
    options = ["--ranks", 2, "--steps", "..2", "--verify"]
    assert replayed(shared, *options) == replayed(trace, *options)
    assert shared.read_bytes() == redacted(trace, tmp_path, "again.msgpack").read_bytes()
    assert records(redacted(shared, tmp_path, "twice.msgpack")) == records(shared)


def test_a_trace_that_begins_late_and_an_imported_one(tmp_path):
    for number, trace in enumerate([REPOSITORY / "schemas/golden/v1-ring", save(tmp_path / "dumps", hang())]):
        assert meaning(redacted(trace, tmp_path, f"{number}.msgpack")) == meaning(trace)
    assert check(tmp_path / "0.msgpack")["ops_before"] > 0
    assert check(tmp_path / "1.msgpack")["findings"][0]["culprits"] == [2]


@pytest.mark.parametrize(
    ("first", "culprits"),
    [
        ("ValueError: wombat", [0, 1]),
        ("wombat.Oops: NCCL failed under wombat", [1]),
        ("torch.distributed.DistNetworkError: wombat", [1]),
        ("RuntimeError: [/wombat/gloo/pair.cc:5] closed", [1]),
        ("KeyboardInterrupt", [1]),
    ],
)
def test_an_exception_still_tells_whose_fault_it_was(tmp_path, first, culprits):
    program = Program(2)
    program.everywhere("all_reduce", 4)
    program.add("end", rank=0, state="died", exception=first, t_ns=10)
    program.add("end", rank=1, state="died", exception="WombatError: of its own", t_ns=20)
    shared = redacted(program.save(tmp_path), tmp_path)
    assert meaning(shared) == meaning(program.save(tmp_path))
    assert (check(shared)["findings"][0]["culprits"], b"ombat" in unpacked(shared)) == (culprits, False)


def test_sites_stay_apart_and_one_file_in_two_folders_stays_one(tmp_path):
    program = Program(3)
    for rank in program.ranks:
        for file in ("a.py", "b.py", "a.py") if rank != 1 else ("a.py", "a.py"):
            program.op(rank, "all_reduce", 4, site=f"/scratch/node{rank}/{file}:7")
    shared = redacted(program.save(tmp_path), tmp_path)
    assert meaning(shared) == meaning(program.save(tmp_path))
    assert (check(shared)["findings"][0]["site"], {op["site"] for op in records(shared, "op")}) == (
        "file2.py:7",
        {"file1.py:7", "file2.py:7"},
    )


def test_groups_keep_their_roles(tmp_path):
    program = mesh_job(dp=2, tp=2)
    for line in program.lines:
        if "description" in line:
            line["description"] = line["description"].replace("mesh", "Wombat")
    trace, shared = program.save(tmp_path), redacted(program.save(tmp_path), tmp_path)
    assert {group.get("description") for group in show(shared)["groups"]} == {None, "dp_name1", "tp_name2"}
    whole, after = replayed(trace, "--ranks", 8), replayed(shared, "--ranks", 8)
    assert "its description says so" in after["assumptions"][0]
    assert after | {"assumptions": None} == whole | {"assumptions": None}


@pytest.mark.parametrize("file", ["megatron/param_and_grad_buffer.py", "torch/distributed/fsdp/layers.py"])
def test_a_frameworks_code_still_tells_what_a_group_is_for(tmp_path, file):
    program = mesh_job(names=False, dp=2, tp=2)
    for line in program.lines:
        if line["event"] == "op" and line["kind"] == "reduce_scatter":
            line["site"] = f"/home/wombat/{file}:5"
    trace = program.save(tmp_path)
    after = replayed(redacted(trace, tmp_path), "--ranks", 8)
    assert (after, "calls it" in " ".join(after["assumptions"])) == (replayed(trace, "--ranks", 8), True)


def test_what_tunes_a_replay_is_kept(tmp_path):
    tuning = {"NCCL_ALGO": "allreduce:^Tree,NVLS", "NCCL_PROTO": "LL128", "NCCL_BUFFSIZE": "0x400000"}
    process = {"settings": tuning | {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_DEBUG_FILE": "/wombat/log"}}
    group = {"ranks": [0, 1], "options": {"max_ctas": "4", "net_name": "wombat"}}
    shared = redacted(steady(Call(), ranks=4, gpus=2, groups=[group], process=process).save(tmp_path), tmp_path)
    assert [it["settings"] for it in records(shared, "process")] == [tuning] * 4
    assert records(shared, "group")[1]["options"] == {"max_ctas": "4"}
    assert [it["uuid"] for it in records(shared, "device")] == ["gpu1", "gpu2", "gpu1", "gpu2"]


def test_a_warning_of_missing_traffic_stays_and_look_alikes_of_public_names_go(tmp_path):
    program = Program(1)
    program.add("note", rank=0, text="the job loaded wombat, whose traffic is not in the trace")
    program.add("device", rank=0, kind="cuda", name="NVIDIA H100 (wombat-7)")
    frame = {"file": "/home/a/torch/nn/wombat.py", "line": 1, "function": "wombat", "internal": True}
    program.add("stack", rank=0, id=0, frames=[frame])
    program.op(0, "custom", 8, name="symm_mem::wombat", like="all_reduce", stack=0)
    program.op(0, "custom", 8, name="symm_mem::two_shot_all_reduce_", like="all_reduce")
    shared = redacted(program.save(tmp_path), tmp_path)
    assert b"wombat" not in unpacked(shared)
    assert "traffic is not in the trace" in check(shared)["notes"][0]
    assert records(shared, "op")[1]["name"] == "symm_mem::two_shot_all_reduce_"

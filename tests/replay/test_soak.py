"""A soak ends clean, or finds what `--test-fault` has done to one round, on every backend."""

import json
import shlex
import signal
import sys
from pathlib import Path

import pytest

from op_kinds import add_every_kind
from programs import Program, records
from stand_in import with_data
from support import processes_using, run, started

NCCL = ["--backend", "nccl", "--share-gpu"]
OPTIONS = {
    "cpu": ["--backend", "cpu"],
    "stand-in threads": [*NCCL, "threads"],
    "stand-in processes": [*NCCL, "processes"],
    "gloo": ["--torch-backend", "gloo"],
    "gpu threads": [*NCCL, "threads"],
    "gpu processes": [*NCCL, "processes"],
    "gpu torch": ["--torch-backend", "nccl"],
}
ALL_REDUCE, ALL_TO_ALL, MESSAGE = range(3)
SEED = 7


def backends(*names):
    marked = [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("gpu")) for name in names]
    return pytest.mark.parametrize("backend", marked)


def experts(ranks=2):
    """Its launches are ALL_REDUCE, ALL_TO_ALL and, from rank 0 to rank 1, MESSAGE."""
    program = Program(ranks)
    for rank in program.ranks:
        key = program.op(rank, "all_reduce", 5000, is_async=True)
        program.wait(rank, key)
        program.op(rank, "all_to_all", 600 * ranks, dtype="bfloat16")
    program.wait(0, program.op(0, "send", 70, peer=1))
    program.wait(1, program.op(1, "recv", 70, peer=0))
    return program


@pytest.fixture
def backend(request):
    return getattr(request, "param", "cpu")


@pytest.fixture
def env(backend, scratch):
    return {"TMPDIR": scratch} | (with_data() if backend.startswith("stand-in") else {})


@pytest.fixture
def shell(env, scratch, tmp_path):
    """Run a command line in `tmp_path`, and give its JSON, once it is seen to leave nothing behind."""

    def shell(line, status):
        result = run(["sh", "-c", line], env, status=status, cwd=tmp_path)
        assert (processes_using(scratch), list(scratch.iterdir())) == ([], [])
        return json.loads(result.stdout)

    return shell


@pytest.fixture
def soak(backend, shell, tmp_path):
    def soak(program, *options, status=0):
        words = ["replay", program.save(tmp_path, "a trace.jsonl"), *OPTIONS[backend], "--seed", SEED, "--json"]
        return shell(shlex.join(map(str, [*words, *options])), status)

    return soak


def splits(trace):
    return [op.get("in_splits") for op in records(trace, "op") if op["kind"] == "all_to_all"]


@backends("cpu", "stand-in threads", "stand-in processes", "gpu threads", "gpu processes")
def test_a_healthy_soak_ends_clean_and_keeps_only_its_last_round(soak, tmp_path):
    program = experts(3)
    result = soak(program, "--soak", 60, "--vary-splits", "-o", "last.msgpack")
    assert (result["status"], result["verified"]) == ("completed", True)
    assert (result["ops_replayed"], result["waits_matched"]) == (60 * program.count("op"), 60 * program.count("wait"))
    summary, bandwidth = result["soak"], result["soak"]["bandwidth"]
    assert (summary["seed"], summary["rounds"], summary["fault"], summary["interrupted"]) == (SEED, 60, None, False)
    assert bandwidth["drift"] == pytest.approx(bandwidth["last_gb_per_s"] / bandwidth["first_gb_per_s"] - 1)
    assert sum(window["rounds"] for window in bandwidth["windows"]) == 59
    assert len(records(tmp_path / "last.msgpack", "done")) == program.count("op")
    assert json.loads(run(["commtrace", "check", tmp_path / "last.msgpack", "--json"]).stdout)["findings"] == []


@backends("cpu", "gpu threads")
def test_every_kind_of_op_soaks_on_several_groups_and_lanes(soak):
    program, members = Program(3), [2, 0]
    add_every_kind(program, program.ranks, 0, 3001)
    add_every_kind(program, members, program.group(members), 7, dtype="complex64", is_async=True)
    program.everywhere("all_to_all", 30, group=program.group(program.ranks), thread=1, stream=5)
    result = soak(program, "--soak", "2500ms", "--vary-splits")
    assert (result["verified"], result["ops_replayed"]) == (True, result["soak"]["rounds"] * program.count("op"))
    assert result["soak"]["elapsed_s"] >= 2.5


@backends("cpu", "stand-in threads", "stand-in processes", "gloo", "gpu threads", "gpu processes", "gpu torch")
def test_a_flipped_bit_is_found_and_found_again_at_once(soak, shell, tmp_path):
    fault = f"flip:45:1:{ALL_TO_ALL}:300"
    result = soak(experts(), "--soak", 100, "--vary-splits", "--test-fault", fault, status=3)
    found = result["soak"]["fault"]
    assert (result["status"], result["soak"]["rounds"], found["round"]) == ("wrong_data", 44, 45)
    assert (found["op"], found["key"], found["ranks"], found["offset"]) == ("all_to_all", [2, False, 0], [1], 600)
    shares = splits(tmp_path / found["trace"])
    assert (shares, found["wrong"][0]["sender"]) == ([[0, 438], [0, 334]], 0)

    again = shell(found["command"], 3)["soak"]
    assert again["rounds"] == 0
    assert again["fault"] == found | {"trace": f"soak-{SEED}-round-45-2.msgpack"}
    assert splits(tmp_path / again["fault"]["trace"]) == shares


@backends("cpu", "stand-in threads", "stand-in processes", "gloo", "gpu threads", "gpu processes")
def test_a_dropped_message_is_found_and_found_again_at_once(soak, shell, backend, tmp_path):
    program = experts()
    # A group's first message makes its sender wait for its receiver, and the other way round.
    program.wait(0, program.op(0, "send", 70, peer=1))
    program.wait(1, program.op(1, "recv", 70, peer=0))
    fault, timeout = f"drop:12:0:{MESSAGE + 1}", 5 if backend.startswith("gpu") else 2
    result = soak(program, "--soak", 100, "--hang-timeout", timeout, "--test-fault", fault, status=3)
    found = result["soak"]["fault"]
    assert (result["status"], result["soak"]["rounds"], found["round"]) == ("hung", 11, 12)
    assert (found["kind"], found["key"], found["ranks"]) == ("hung", [2, True, 0], [0, 1])
    assert len(records(tmp_path / found["trace"], "op")) == program.count("op")

    again = shell(found["command"], 3)["soak"]
    assert (again["rounds"], again["fault"] | {"trace": None}) == (0, found | {"trace": None})


def test_the_text_says_all_that_is_needed_and_another_round_is_clean(tmp_path):
    command = ["replay", experts().save(tmp_path).name, "--backend", "cpu", "--test-fault", "flip:3:0:0:4321"]
    text = run([*command, "--soak", 9, "--seed", 5], {"NCCL_ALGO": "Tree"}, status=3, cwd=tmp_path).stdout
    assert "soak with seed 5: 2 clean rounds" in text
    assert "had wrong data in all_reduce (1, false, 0) on rank 0" in text
    assert "first wrong at byte offset 17284, in element 4321" in text
    assert "its trace is soak-5-round-3.msgpack" in text
    assert text.endswith(f"{shlex.join(command)} --seed 5 --only-round 3\n")
    assert "NCCL_ALGO=Tree " in text.splitlines()[-1]
    assert "5 clean rounds" in run([*command, "--seed", 5, "--only-round", 2, "--soak", 5], cwd=tmp_path).stdout


def test_splits_follow_from_the_seed_and_the_round_and_may_be_empty(soak, tmp_path):
    def shares(*options):
        soak(experts(3), "--vary-splits", "-o", "round", "--force", *options)
        return splits(tmp_path / "round")

    rounds = [shares("--only-round", number) for number in range(1, 13)]
    assert shares("--soak", 12) == rounds[-1] != shares("--soak", 12, "--seed", SEED + 1)
    assert len(set(map(str, rounds))) > 8
    sizes = [size for rows in rounds for row in rows for size in row]
    assert (min(sizes), 600 < max(sizes) <= 1200) == (0, True)


def test_jitter_changes_which_rank_comes_last(soak, tmp_path):
    program = Program(2, backend="gloo")
    for _ in range(40):
        program.everywhere("all_reduce", 8)
    soak(program, "--only-round", 1, "--jitter", "300ms", "-o", "round")
    began = [[op["t_ns"] for op in records(tmp_path / "round", "op") if op["rank"] == rank] for rank in (0, 1)]
    leads = [second - first for first, second in zip(*began, strict=True)]
    assert min(leads) < -20e6
    assert max(leads) > 20e6


@backends("cpu", "stand-in threads")
def test_ctrl_c_gives_the_summary_so_far(backend, env, scratch, tmp_path):
    command = ["replay", experts().save(tmp_path), *OPTIONS[backend], "--soak", "2h", "--json", "-o", "last"]
    with started(command, env, tmp_path) as running:
        running.until(lambda: "clean round" in running.result().stderr)
        running.process.send_signal(signal.SIGINT)
        assert running.process.wait(60) == 130
        result = running.result()
    summary = json.loads(result.stdout)["soak"]
    assert (summary["interrupted"], summary["fault"]) == (True, None)
    assert summary["rounds"] > 0
    assert summary["bandwidth"]["gb_per_s"] > 0
    assert f"soaking for 2 h 0 min with --seed {summary['seed']}" in result.stderr
    assert (processes_using(scratch), list(scratch.iterdir())) == ([], [])


@backends("stand-in threads", "gpu threads")
def test_a_fault_on_another_node_is_found(mpirun, backend, env, tmp_path):
    launched = [*mpirun, Path(sys.executable).with_name("replay"), experts(4).save(tmp_path), *OPTIONS[backend]]
    options = ["--soak", 100, "--vary-splits", "--json", "--test-fault", f"flip:30:3:{ALL_REDUCE}:9"]
    summary = json.loads(run([*launched, *options], env, status=3, cwd=tmp_path).stdout)["soak"]
    found = summary["fault"]
    assert (summary["rounds"], summary["launched"], found["round"], found["ranks"]) == (29, 2, 30, [3])
    assert len(records(tmp_path / found["trace"], "done")) == experts(4).count("op")

    again = run([*mpirun, "env", *shlex.split(found["command"])], env, status=3, cwd=tmp_path)
    assert json.loads(again.stdout)["soak"]["fault"]["wrong"] == found["wrong"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--soak", "0"], "needed a time with its unit"),
        (["--soak", "soon"], "or a count of rounds"),
        (["--soak", "5", "--jitter", "3"], "such as 200us"),
        (["--soak", "5", "--repeat", "2"], "cannot be used with"),
        (["--only-round", "5"], "--seed"),
        (["--vary-splits"], "--vary-splits is for a soak"),
    ],
)
def test_wrong_options_are_explained(options, words):
    assert words in run(["replay", "trace", *options], status=2).stderr


def test_a_soak_that_cannot_end_well_does_not_begin(tmp_path):
    command = ["replay", tmp_path / "trace.jsonl", "--backend", "cpu", "--soak", "1h"]
    program = experts()
    program.everywhere("custom", 8, name="mystery")
    program.save(tmp_path)
    assert "would fail at its end" in run(command, status=1, cwd=tmp_path).stderr

    program = experts()
    program.op(0, "all_reduce", 8)
    for rank in program.ranks:
        program.add("end", rank=rank, state="stalled")
    program.save(tmp_path)
    assert "a soak repeats a job that finished" in run(command, status=1, cwd=tmp_path).stderr

"""`--custom-op` runs a trace's custom ops with the user's functions, which are in own_kernels.py."""

import json
import re
import sys
from pathlib import Path

import pytest

from programs import Program, records
from support import run, warm_workers

KERNELS = Path(__file__).with_name("own_kernels.py")
GPU = pytest.param("nccl", marks=pytest.mark.gpu)


def dispatches(ranks=2):
    program = Program(ranks)
    for rank in program.ranks:
        shares = [16 * (1 + rank + 2 * peer) for peer in program.ranks]
        key = program.op(rank, "custom", sum(shares), name="dispatch", like="all_to_all", is_async=True)
        program.lines[-1].update(in_splits=shares, out_count=None)
        program.wait(rank, key)
    return program


def with_function(trace, function, *options):
    return ["replay", trace, "--device", "cpu", "--custom-op", f"dispatch={function}", *warm_workers(), *options]


@pytest.mark.parametrize("library", ["gloo", "streams", GPU])
def test_the_functions_run_and_their_results_are_verified(tmp_path, library):
    program = dispatches()
    last = program.ranks[-1]
    pair = program.group([last, 0])
    for rank in (last, 0):
        program.op(rank, "custom", 10, name="combine", like="all_to_all", group=pair, dtype="int64")
        program.op(rank, "custom", 9000, name="sum", like="all_reduce", group=pair, dtype="bfloat16")
    program.everywhere("custom", 8, name="other", like="all_reduce")
    program.everywhere("all_to_all", 600)
    for rank, like, peer, counts in ((0, "send", last, (5, 0)), (last, "recv", 0, (0, 5))):
        key = program.op(rank, "custom", *counts, name="pass", like=like, peer=peer, key=[1, True, 0], is_async=True)
        program.wait(rank, key)
    functions = {"dispatch": "own_kernels:dispatch", "sum": f"{KERNELS}:sum_up", "combine": "own_kernels:exchange"}
    functions["pass"] = functions["combine"]
    env = {"PYTHONPATH": KERNELS.parent}
    if library == "streams":
        env = {"PYTHONPATH": f"{KERNELS.parent}:{KERNELS.with_name('faulty_torch')}", "STAND_IN_LOG": tmp_path / "log"}
    command = ["replay", program.save(tmp_path), "--torch-backend", "nccl" if library == "nccl" else "gloo", "--json"]
    command += [f"--custom-op={name}={function}" for name, function in functions.items()]
    result = json.loads(run([*command, "--soak", 40, "--seed", 1, "--vary-splits"], env, cwd=tmp_path).stdout)
    assert (result["verified"], result["ops_replayed"]) == (True, 40 * program.count("op"))
    assert {op["name"]: op["function"] for op in result["custom_ops"]} == functions | {"other": None}


def test_a_soak_finds_a_bug_that_only_an_empty_split_shows(tmp_path):
    command = with_function(dispatches().save(tmp_path), "own_kernels:dispatch_with_a_bug")
    options = ["--soak", 500, "--seed", 3, "--vary-splits", "--json"]
    summary = json.loads(run([*command, *options], {"PYTHONPATH": KERNELS.parent}, status=3, cwd=tmp_path).stdout)[
        "soak"
    ]
    found, wrong = summary["fault"], summary["fault"]["wrong"][0]
    assert summary["rounds"] > 0
    assert (wrong["name"], wrong["offset"], wrong["sender"]) == ("dispatch", 0, 1)
    assert records(tmp_path / found["trace"], "op")[wrong["rank"]]["out_splits"][0] == 0

    again = json.loads(run(["sh", "-c", found["command"]], status=3, cwd=tmp_path).stdout)["soak"]
    assert (again["rounds"], again["fault"]["wrong"]) == (0, found["wrong"])


def test_a_function_that_raises_is_named_with_its_op_and_round(tmp_path):
    command = with_function(dispatches().save(tmp_path), f"{KERNELS}:fails_at_third_call", "--soak", 9)
    text = run(command, status=1, cwd=tmp_path).stdout
    assert f"custom op dispatch ran as {KERNELS}:fails_at_third_call" in text
    error = (
        r"rank 1: dispatch \(1, false, 0\): \S+:fails_at_third_call raised KeyError at \S+own_kernels.py:\d+: 'no such"
    )
    assert re.search(error, text)
    assert "--only-round 3" in text


def test_code_that_cannot_be_loaded_is_explained(tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_dependency")
    (tmp_path / "json.py").write_text("")
    cases = {
        "no_such.module:f": "has no module no_such.module; install it",
        "gone.py:f": "there is no file",
        "broken.py:f": "raised ModuleNotFoundError at " + str(tmp_path / "broken.py:1"),
        "json.py:dumps": "another module is called json",
        "json:no_such": "has no no_such",
        "json:__name__": "which is no function",
    }
    script = "import sys\nfrom commtrace._replay.kernels import Kernel\nfor target in sys.argv[1:]:\n"
    script += "    try: Kernel(target)\n    except RuntimeError as error: print(error)"
    said = run([sys.executable, "-I", "-c", "import json\n" + script, *cases], cwd=tmp_path).stdout.splitlines()
    assert [words for words, line in zip(cases.values(), said, strict=True) if words not in line] == []

    # The current folder is not searched.
    result = run(with_function(dispatches(1).save(tmp_path), "broken:f"), status=1, cwd=tmp_path)
    assert "has no module broken" in result.stderr


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["dispatch"], 2, "needed NAME=MODULE:FUNCTION"),
        (["dispatch=module"], 2, "needed NAME=MODULE:FUNCTION"),
        (["=module:f"], 2, "needed NAME=MODULE:FUNCTION"),
        (["dispatch=module:f()"], 2, "needed NAME=MODULE:FUNCTION"),
        (["dispach=module:f"], 1, "has no custom op of that name; it has dispatch"),
        (["mystery=module:f"], 1, "mystery, which cannot be replayed: it is a custom op that is like no other kind"),
        (["dispatch=module:f", "--backend", "cpu"], 1, "only the torch backend can call"),
    ],
)
def test_a_wrong_option_is_explained(tmp_path, options, status, words):
    program = dispatches()
    program.everywhere("custom", 8, name="mystery")
    assert words in run(["replay", program.save(tmp_path), "--custom-op", *options], status=status).stderr


def test_no_node_loads_code_that_another_names(mpirun, tmp_path):
    trace, replay = dispatches().save(tmp_path), Path(sys.executable).with_name("replay")
    first = [replay, *with_function(trace, f"{KERNELS}:dispatch")[1:]]
    result = run([*mpirun[:-1], 1, *first, ":", "-n", 1, replay, trace], status=1)
    assert "with rank 1: it has no --custom-op for dispatch" in result.stderr

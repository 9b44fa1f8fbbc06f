"""`minimize`, and the script that `export --format pytorch` writes."""

import ast
import json
import time

import pytest

from diagnoses import HANG_TIMEOUT_S, forked, verdicts
from programs import Program, records, show
from support import run, started, torchrun


def minimized(trace, folder):
    run(["commtrace", "minimize", trace, "-o", folder / "small.msgpack"])
    assert verdicts(folder / "small.msgpack")[0] == verdicts(trace)[0]
    return folder / "small.msgpack"


def script_of(trace, folder):
    run(["commtrace", "export", trace, "--format", "pytorch", "-o", folder / "repro.py"])
    return folder / "repro.py"


def recorded(command, folder, backend, status):
    trace = folder / "again.msgpack"
    timeout = HANG_TIMEOUT_S[backend] if status else 120
    run(["commtrace", "record", "-o", trace, "--hang-timeout", timeout, "--", *command], status=status)
    return trace


def test_late_split_shrinks_to_one_op_a_rank(record, backend, tmp_path):
    small = minimized(record("faults.py", "late_split", backend).trace, tmp_path)
    assert [rank["ops"] for rank in show(small)["ranks"]] == [{"all_to_all": 1}] * 4


def test_the_script_for_group_order_is_short_and_hangs(record, backend, tmp_path):
    small = minimized(record("faults.py", "group_order", backend).trace, tmp_path)
    script = script_of(small, tmp_path)
    assert len(script.read_text().splitlines()) < 60
    with started(torchrun(script)) as job:
        job.until(lambda: job.result().stdout.count("started") == 4)
        time.sleep(HANG_TIMEOUT_S[backend])
        result = job.result()
    assert (result.returncode, result.stdout.count("finished")) == (None, 0)


@pytest.mark.parametrize("name", ["group_not_created", "stalled_in_mesh", "both_receive"])
def test_the_script_hangs_on_the_same_rank(record, backend, tmp_path, name):
    small = minimized(record("faults.py", name, backend).trace, tmp_path)
    again = recorded(forked(script_of(small, tmp_path)), tmp_path, backend, status=3)
    assert verdicts(again)[0][2] == verdicts(small)[0][2]


def test_the_script_of_a_healthy_trace_makes_the_same_calls(backend, tmp_path):
    program = Program(3, backend=backend)
    ends = program.group([2, 0], backend=backend)
    program.everywhere("all_reduce", 4, dtype="int64", reduce_op="max")
    program.everywhere("all_gather", 2, 6, dtype="bfloat16")
    program.everywhere("reduce_scatter", 6, 2)
    for rank in program.ranks:
        program.op(rank, "all_to_all", 3, 3 * rank, in_splits=[0, 1, 2], out_splits=[rank] * 3)
        program.op(rank, "gather", 2, 6 if rank == 1 else 0, root=1)
        program.op(rank, "scatter", 6 if rank == 1 else 0, 2, root=1)
        program.wait(rank, program.op(rank, "reduce", 5, root=2, is_async=True))
        batch = program.op(rank, "send", 7, peer=(rank + 1) % 3, member=0)
        program.op(rank, "recv", 7, peer=(rank - 1) % 3, member=1, key=batch)
        program.wait(rank, batch)
    program.wait(0, program.op(0, "send", 9, peer=1))
    program.wait(1, program.op(1, "recv", 9, peer=0))
    for rank in (0, 2):
        program.op(rank, "broadcast", 3, root=2, group=ends)
    trace = program.save(tmp_path)

    def calls(trace):
        fields = ("rank", "kind", "dtype", "peer", "root", "member")
        ops = [op for op in records(trace, "op") if op["kind"] != "barrier"]
        sizes = [max(op["in_count"], op["out_count"]) for op in ops]
        return [(*map(op.get, fields), op.get("reduce_op", "sum"), size) for op, size in zip(ops, sizes, strict=True)]

    again = recorded(forked(script_of(trace, tmp_path), backend, ranks=3), tmp_path, backend, status=0)
    assert calls(again) == calls(trace)
    assert verdicts(again) == []


def test_text_from_a_trace_stays_a_comment(tmp_path):
    def script(site, name):
        program, folder = Program(2), tmp_path / name
        program.everywhere("all_reduce", 4, site=site)
        folder.mkdir()
        return script_of(program.save(folder), folder).read_text()

    odd = script('a"""\nraise SystemExit\r\x1b[2J.py:1', "odd")
    assert ast.dump(ast.parse(odd)) == ast.dump(ast.parse(script("a.py:1", "plain")))
    assert "\x1b" not in odd


def test_a_graph_survives_shrinking(tmp_path):
    program = Program(3)
    for rank in program.ranks:
        program.add("graph_capture", rank=rank, graph=1)
        program.op(rank, "all_reduce", 8, graph=1)
        for step in range(20):
            if (rank, step) == (2, 11):
                program.op(rank, "all_reduce", 8)
            else:
                program.add("graph_launch", rank=rank, graph=1)
    output = tmp_path / "small.msgpack"
    result = json.loads(run(["commtrace", "minimize", program.save(tmp_path), "-o", output, "--json"]).stdout)
    assert (result["ops_before"], result["ops_after"]) == (60, 3)
    assert verdicts(output) == [("mixed_graph_modes", "warning", [2])]


def test_a_healthy_trace_cannot_be_minimized(tmp_path):
    program = Program(2)
    program.everywhere("barrier")
    result = run(["commtrace", "minimize", program.save(tmp_path), "-o", tmp_path / "small.msgpack"], status=1)
    assert "finds no fault" in result.stderr
    assert not (tmp_path / "small.msgpack").exists()

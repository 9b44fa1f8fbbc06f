"""A command ends by naming the likely next one, which works as it is printed."""

import json
import shlex
import shutil
import subprocess

import pytest

from importing.written import hang, save
from support import environment, run


def hint(result):
    purpose, line = result.stderr.splitlines()[-2:]
    assert purpose.startswith("next, "), result.stderr
    return line


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("record -- true", "commtrace doctor"),
        ("show good.jsonl", "replay good.jsonl"),
        ("replay good.jsonl --backend cpu", "commtrace dashboard good.jsonl -o good.html"),
        ("replay good.jsonl --backend cpu -o r.msgpack", "commtrace show r.msgpack"),
        ("replay hung.jsonl --backend cpu --hang-timeout 1", "commtrace check hung.jsonl"),
        ("replay hung.jsonl --backend cpu --hang-timeout 1 -o r", "commtrace minimize r -o r.small.msgpack"),
        ("replay good.jsonl --backend cpu --versus=--verify --pairs 1", "commtrace show good.jsonl"),
        (
            "replay good.jsonl --backend cpu --versus=--verify --pairs 1 --keep k",
            "commtrace dashboard k/base-1.msgpack k/new-1.msgpack -o k.html",
        ),
        ("check good.jsonl", "commtrace show good.jsonl"),
        ("check hung.jsonl", "commtrace minimize hung.jsonl -o hung.small.msgpack"),
        ("minimize hung.jsonl -o s.msgpack", "commtrace export s.msgpack --format pytorch -o s.py"),
        ("merge good.jsonl -o m.msgpack", "commtrace show m.msgpack"),
        ("import good.jsonl -o i.msgpack", "commtrace show i.msgpack"),
        ("export good.jsonl --format msgpack -o e.msgpack", "commtrace show e.msgpack"),
        ("export good.jsonl --format jsonl -o e.jsonl", "commtrace show e.jsonl"),
        ("export good.jsonl --format execution-trace -o e", "commtrace show e"),
        ("export good.jsonl --format perfetto -o e.pftrace", "xdg-open https://ui.perfetto.dev"),
        ("export hung.jsonl --format pytorch -o e.py", "torchrun --nproc-per-node 4 e.py"),
        ("compare good.jsonl slow.jsonl", "commtrace dashboard good.jsonl slow.jsonl -o slow.html"),
        ("compare good.jsonl good.jsonl", "commtrace dashboard good.jsonl -o good.html"),
        ("dashboard good.jsonl -o d.html", "xdg-open d.html"),
        ("doctor --python /dev/null", "commtrace doctor --python PATH"),
    ],
)
def test_each_verb_names_the_next(folder, line, wanted):
    result = run(["commtrace", *line.split()], status=None, cwd=folder)
    assert shlex.split(hint(result)) == wanted.split()
    assert "next, " not in result.stdout


@pytest.mark.parametrize("name", ["my run's $HOME; (1).jsonl", "-x.jsonl", "größe #1.jsonl"])
def test_the_lines_lead_a_shell_from_a_hang_to_a_script(folder, name):
    shutil.copy(folder / "hung.jsonl", folder / name)
    (folder / name).with_suffix(".small.msgpack").write_text("an earlier file")
    line = hint(run(["commtrace", "check", "--", name], status=3, cwd=folder))
    for _ in ("minimize", "export"):
        line = hint(run(["sh", "-c", line], cwd=folder))
    assert "all_reduce" in (folder / shlex.split(line)[-1]).read_text()
    assert (folder / name).with_suffix(".small.msgpack").read_text() == "an earlier file"


def test_the_options_that_chose_the_trace_go_along(folder):
    save(folder / "dumps", hang(1), "a_{}")
    save(folder / "dumps", hang(2), "b_{}")
    line = hint(run(["commtrace", "check", "dumps", "--prefix", "b_", "--job", "hung"], status=3, cwd=folder))
    result = run(["sh", "-c", line.replace(" -o ", " --json -o ")], cwd=folder)
    assert json.loads(result.stdout)["finding"]["culprits"] == [2]


@pytest.mark.parametrize(
    "line",
    [
        "commtrace show good.jsonl --json",
        "commtrace check good.jsonl --hosts",
        "commtrace export good.jsonl --format jsonl -o -",
        "commtrace show good.jsonl | cat",
        "commtrace show good.jsonl > /dev/null",
        "cat good.jsonl | commtrace show /dev/stdin",
        "COMMTRACE_HINTS=off commtrace show good.jsonl",
    ],
)
def test_a_script_hears_nothing(folder, line):
    result = run(["sh", "-c", line], cwd=folder)
    assert result.stderr == ""


@pytest.mark.parametrize("name", [b"a\x1b[2Jb.jsonl", b"a\nb.jsonl", b"\xff.jsonl"])
def test_a_path_that_cannot_be_pasted_gets_no_line(folder, name):
    (folder / "good.jsonl").rename(folder / name.decode(errors="surrogateescape"))
    with (folder / "log").open("w") as log:
        command = ["commtrace", "show", name]
        result = subprocess.run(command, env=environment(), cwd=folder, stdout=log, stderr=subprocess.PIPE, check=True)
    assert result.stderr == b""

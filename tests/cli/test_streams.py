"""Each verb on a closed pipe and on a terminal."""

import contextlib
import os
import pty
import re
import subprocess

import pytest

from support import TIMEOUT_S, environment

CPU = "--backend cpu --pace none --hang-timeout 1"
LINES = [
    ("--help", 0),
    ("replay --help", 0),
    ("completions bash", 0),
    ("doctor --python /dev/null", 0),
    ("show good.jsonl --by-op", 0),
    ("show good.jsonl --json", 0),
    ("check hung.jsonl", 3),
    ("check hung.jsonl --hosts", 3),
    ("minimize hung.jsonl -o small.msgpack --force", 0),
    ("minimize hung.jsonl -o -", 0),
    ("compare good.jsonl slow.jsonl", 4),
    ("compare good.jsonl slow.jsonl --markdown -", 4),
    ("dashboard good.jsonl -o -", 0),
    ("merge good.jsonl -o -", 0),
    ("import good.jsonl -o -", 0),
    *((f"export good.jsonl --format {name} -o -", 0) for name in ("jsonl", "perfetto", "pytorch", "msgpack")),
    (f"replay good.jsonl {CPU}", 0),
    (f"replay hung.jsonl {CPU}", 3),
    (f"replay hung.jsonl {CPU} -o -", 3),
]
COLOUR = re.compile(rb"\x1b\[[0-9;]*m")


@pytest.mark.parametrize(("line", "status"), LINES)
def test_a_closed_pipe_is_no_error_and_hides_no_verdict(folder, line, status):
    reader, closed = os.pipe()
    os.close(reader)
    command, options = ["commtrace", *line.split()], {"env": environment(), "cwd": folder, "timeout": TIMEOUT_S}
    try:
        heard = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True, **options)
        unheard = subprocess.run(command, stdout=closed, stderr=closed, **options)
    finally:
        os.close(closed)
    assert (heard.returncode, unheard.returncode) == (status, status), heard.stderr
    assert not re.search("panic|pipe|cannot write|^next", heard.stderr, re.M), heard.stderr


def on_terminal(folder, line, **variables):
    """The exit code, and all that was shown."""
    inherited = {name: value for name, value in environment({"TERM": "xterm"}).items() if "COLOR" not in name}
    (screen, terminal), shown = pty.openpty(), b""
    command = ["commtrace", *line.split()]
    with subprocess.Popen(command, env=inherited | variables, cwd=folder, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
            while part := file.read(1 << 16):
                shown += part
    return process.returncode, shown


@pytest.mark.parametrize("line", ["--help", "chekc", "replay --ranks many"])
def test_no_color_takes_the_styles_out_of_help_and_usage(folder, line):
    assert COLOUR.search(on_terminal(folder, line)[1])
    assert b"\x1b" not in on_terminal(folder, line, NO_COLOR="1")[1]


@pytest.mark.parametrize("line", ["check hung.jsonl", "compare good.jsonl slow.jsonl", f"replay good.jsonl {CPU}"])
def test_reports_and_progress_have_no_colour(folder, line):
    _, shown = on_terminal(folder, line, NO_COLOR="1")
    assert (len(shown) > 200, COLOUR.search(shown)) == (True, None)


@pytest.mark.parametrize(
    "line",
    [
        "merge good.jsonl",
        "import good.jsonl",
        "minimize hung.jsonl",
        "export good.jsonl --format msgpack",
        "record",
        "replay good.jsonl",
    ],
)
def test_a_terminal_is_not_filled_with_a_trace(folder, line):
    status, shown = on_terminal(folder, f"{line} -o -" + " -- true" * (line == "record"))
    assert (status, b"name a file with -o" in shown) == (1, True)

"""A command that takes a while says so, on a terminal alone."""

import contextlib
import json
import os
import pty
import select
import subprocess

import pytest

from programs import Program
from support import TIMEOUT_S, environment


@pytest.mark.parametrize("verb", ["check", "show"])
def test_progress_shows_on_a_terminal_and_not_in_a_log(tmp_path, verb):
    program = Program(2)
    program.everywhere("all_reduce", 8)
    screen, terminal = pty.openpty()
    with contextlib.ExitStack() as stack:
        for descriptor in (screen, terminal):
            stack.callback(os.close, descriptor)
        # Both wait for their trace, and the one with a log has waited longer.
        command, env = ["commtrace", verb, "/dev/stdin", "--json"], environment({"TERM": "xterm"})
        logged, watched = (
            stack.enter_context(
                subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)
            )
            for stderr in (subprocess.PIPE, terminal)
        )
        shown = b""
        while shown.count(b"opening") < 3:
            assert select.select([screen], [], [], TIMEOUT_S)[0], shown
            shown += os.read(screen, 4096)
        trace = program.save(tmp_path).read_bytes()
        (plain, log), (report, _) = logged.communicate(trace), watched.communicate(trace)
    assert (logged.returncode, watched.returncode, log) == (0, 0, b"")
    assert json.loads(report) == json.loads(plain)

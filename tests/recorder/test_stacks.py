"""Stacks are read from the interpreter's memory, so they are compared with Python's own. It needs no torch."""

import json
from pathlib import Path

import commtrace
from support import python, run

MAX_DEPTH = 128


def test_stacks_are_those_that_python_reports(tmp_path: Path) -> None:
    expected = json.loads(run(python("frames.py", tmp_path)).stdout)
    (rank,) = commtrace.load(tmp_path).ranks
    assert rank.events("note") == [], "the fallback that takes the GIL was used"
    stacks = {it["id"]: [[f["file"], f["line"], f["function"]] for f in it["frames"]] for it in rank.events("stack")}
    assert [stacks[call["stack"]] for call in rank.events("new_group")] == [stack[:MAX_DEPTH] for stack in expected]
    assert len(stacks) == len({str(stack) for stack in expected})

"""Stacks are read from the interpreter's memory, so they are compared with Python's own."""

import json
from pathlib import Path

import commtrace
from support import python, run

MAX_DEPTH = 128
DEPRECATED = """import torch.distributed as dist, typing_extensions
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
typing_extensions.deprecated("use another")(dist.barrier)()
dist.destroy_process_group()
"""


def test_stacks_are_those_that_python_reports(tmp_path: Path) -> None:
    expected = json.loads(run(python("frames.py", tmp_path)).stdout)
    (rank,) = commtrace.load(tmp_path).ranks
    assert rank.events("note") == [], "the fallback that takes the GIL was used"
    stacks = {it["id"]: [[f["file"], f["line"], f["function"]] for f in it["frames"]] for it in rank.events("stack")}
    assert [stacks[call["stack"]] for call in rank.events("new_group")] == [stack[:MAX_DEPTH] for stack in expected]
    assert len(stacks) == len({str(stack) for stack in expected})


def test_the_wrapper_of_a_deprecated_collective_is_no_call_site(tmp_path: Path) -> None:
    (tmp_path / "job.py").write_text(DEPRECATED)
    run(python(tmp_path / "job.py"), {"COMMTRACE_DIR": tmp_path / "shards"})
    assert [op.site for op in commtrace.load(tmp_path / "shards").ops] == ["job.py:3"]


def test_a_job_in_a_folder_like_one_of_torchs_has_its_own_lines(tmp_path: Path) -> None:
    (folder := tmp_path / "torch" / "utils").mkdir(parents=True)
    (folder / "job.py").write_text(DEPRECATED)
    run(python(folder / "job.py"), {"COMMTRACE_DIR": tmp_path / "shards"})
    assert [op.site for op in commtrace.load(tmp_path / "shards").ops] == ["job.py:3"]

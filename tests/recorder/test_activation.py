"""Starting the recorder, its options, and what it does when it cannot record."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import commtrace
from support import JOBS, python, run, torchrun
from traces import assert_sound, hook_of

ONE_OP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
dist.destroy_process_group()
"""


def warnings(stderr: str) -> list[str]:
    return [line for line in stderr.splitlines() if line.startswith("commtrace:")]


def test_one_variable_records_an_unchanged_job(tmp_path: Path) -> None:
    env = {"COMMTRACE_DIR": tmp_path, "COMMTRACE_LABELS": "model=mlp, lr=1e-3", "SLURM_JOB_ID": 7}
    env |= {"NCCL_BUFFSIZE": 1024, "NCCL_AUTH_TOKEN": "hunter2", "MY_PASSWORD": "hunter2"}
    run(torchrun("workloads.py", "ddp", "--steps=2", ranks=2, cold=True), env)
    trace = commtrace.load(tmp_path)
    assert_sound(trace, "native")
    assert (trace.world_size, trace.labels) == (2, {"model": "mlp", "lr": "1e-3"})
    (process,) = trace.ranks[0].events("process")
    assert process["settings"]["NCCL_BUFFSIZE"] == "1024"
    assert process["versions"].keys() >= {"python", "torch"}
    assert [b"hunter2" in shard.read_bytes() for shard in tmp_path.iterdir()] == [False, False]


@pytest.mark.parametrize("activated", [False, True])
def test_the_package_does_not_import_torch(tmp_path: Path, activated: bool) -> None:
    code = "from sys import modules; print('commtrace' in modules)\n"
    code += "import commtrace; commtrace.step(); print('torch' in modules)"
    result = run([sys.executable, "-c", code], {"COMMTRACE_DIR": tmp_path} if activated else {})
    assert (result.stdout.split(), result.stderr, list(tmp_path.iterdir())) == ([str(activated), "False"], "", [])


def test_a_bad_variable_is_ignored_with_a_warning(tmp_path: Path) -> None:
    env = {"COMMTRACE_DIR": tmp_path, "COMMTRACE_HOOK": "fast", "COMMTRACE_HANG_TIMEOUT": "soon"}
    result = run([sys.executable, "-c", ONE_OP], env | {"COMMTRACE_LABELS": json.dumps({"a,b": "c=d", "n": 1})})
    assert [line.split()[1] for line in warnings(result.stderr)] == ["COMMTRACE_HOOK", "COMMTRACE_HANG_TIMEOUT"]
    assert commtrace.load(tmp_path).labels == {"a,b": "c=d", "n": "1"}


def test_a_bad_argument_is_an_error(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="auto, native, portable"), commtrace.record(tmp_path, hook="fast"):
        pass


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path: Path, hook: str) -> None:
    (tmp_path / "file").touch()
    result = run(
        [sys.executable, "-c", ONE_OP * 2], {"COMMTRACE_DIR": tmp_path / "file/shards", "COMMTRACE_HOOK": hook}
    )
    (warning,) = warnings(result.stderr)
    assert f"cannot write to {tmp_path}/file/shards" in warning


def test_a_shard_that_cannot_grow_costs_one_warning_and_keeps_what_it_had(tmp_path: Path, hook: str) -> None:
    limited = ["prlimit", f"--fsize={300 << 10}", *python("lives.py", "many_ops", tmp_path)]
    result = run(limited, {"COMMTRACE_DIR": tmp_path, "COMMTRACE_HOOK": hook})
    (warning,) = warnings(result.stderr)
    assert warning.endswith("the job goes on unrecorded")
    assert result.stdout.splitlines()[-1] == "1.0"
    (rank,) = commtrace.load(tmp_path).ranks
    assert (rank.end.state, "recording stopped" in rank.end.reason) == ("unknown", True)
    assert 0 < len(rank.ops) < 12_000
    assert 128 * 1024 / len(rank.ops) < 40, "bytes for an op, its wait and their returns"


def test_a_torch_that_fails_the_self_test_gets_the_portable_hook(tmp_path: Path) -> None:
    env = {"XDG_CACHE_HOME": tmp_path / "cache", "COMMTRACE_HOOK": "native"}
    # The self-test runs in sys.executable, which here crashes as a wrong guess would.
    crashing = tmp_path / "crashing"
    crashing.write_text("#!/bin/sh\necho began\nkill -SEGV $$\n")
    crashing.chmod(0o755)
    code = f"import sys; sys.executable = {str(crashing)!r}\n{ONE_OP}"
    first = run([sys.executable, "-c", code], env | {"COMMTRACE_DIR": tmp_path / "first"})
    run([sys.executable, "-c", ONE_OP], env | {"COMMTRACE_DIR": tmp_path / "cached"})
    shutil.rmtree(tmp_path / "cache")
    run([sys.executable, "-c", ONE_OP], env | {"COMMTRACE_DIR": tmp_path / "retested"})
    ranks = [commtrace.load(tmp_path / name).ranks[0] for name in ("first", "cached", "retested")]
    assert [(hook_of(rank), len(rank.ops)) for rank in ranks] == [("portable", 1), ("portable", 1), ("native", 1)]
    assert "failed the self-test: it ended with status -11" in warnings(first.stderr)[0]
    assert "failed the self-test" in ranks[0].events("note")[0]["text"]


def test_load_says_what_is_wrong(tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match="missing"):
        commtrace.load(tmp_path / "missing")
    with pytest.raises(ValueError, match="not a trace"):
        commtrace.load(JOBS)

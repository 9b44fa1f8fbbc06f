"""A job that has loaded a library which bypasses torch.distributed gets a note wherever its trace is read.

Empty modules of the libraries' names stand in for them.
"""

import json
import sys

import pytest

from support import run

AITER = "aiter.dist.device_communicators.custom_all_reduce"
MODULES = {
    "nixl_ep": "",
    AITER: "",
    "nccl.core": "",
    "transformer_engine.pytorch.module.base": "_ub_communicators = None\ndef initialize_ub(size): return size",
    "pplx_kernels": "raise ImportError",
    "mscclpp": "",
}
JOB = f"""
import contextlib, importlib.util, os
import nixl_ep
import torch, torch.distributed as dist
import nccl.core
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(4))
import {AITER}
from transformer_engine.pytorch.module import base
assert "USERBUFFERS" not in os.environ or base.initialize_ub(3) == 3
with contextlib.suppress(ImportError):
    import pplx_kernels
assert importlib.util.find_spec("mscclpp")
dist.destroy_process_group()
"""


def record(folder, **env):
    for module, source in MODULES.items():
        path = folder / f"{module.replace('.', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    run([sys.executable, "-c", JOB], {"COMMTRACE_DIR": folder / "shards", **env}, cwd=folder)
    return folder / "shards"


def libraries(notes):
    return {note.removeprefix("rank 0: the job loaded ").partition(", whose traffic is not in")[0] for note in notes}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record(tmp_path_factory.mktemp("bypass"))


@pytest.mark.parametrize("command", [["show"], ["check"], ["replay", "--backend", "cpu"]])
def test_each_command_names_the_libraries_that_were_loaded(trace, command):
    expected = {"NIXL EP", "AITER's custom all-reduce", "nccl4py"}
    notes = json.loads(run(["commtrace", *command, trace, "--json"]).stdout)["notes"]
    assert libraries(notes) == expected
    assert ["record --nccl-direct" in note for note in notes] == ["nccl4py" in note for note in notes]
    result = run(["commtrace", *command, trace])
    text = " ".join((result.stdout + result.stderr).split())
    assert [text.count(note) for note in notes] == [1, 1, 1]


def test_direct_calls_that_are_recorded_need_no_note_and_userbuffers_in_use_do(tmp_path):
    trace = record(tmp_path, COMMTRACE_NCCL_DIRECT=1, USERBUFFERS=1)
    notes = json.loads(run(["commtrace", "show", trace, "--json"]).stdout)["notes"]
    assert libraries(notes) == {"NIXL EP", "AITER's custom all-reduce", "Transformer Engine's userbuffers"}

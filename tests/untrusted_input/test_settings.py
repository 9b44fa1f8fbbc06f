"""A trace chooses no library to load and no path to write, in a replay's workers or in an exported script."""

import json

import pytest

from programs import Program
from stand_in import for_replay
from support import run

MARK = "planted"
NAMES = """NCCL_NET NCCL_NET_PLUGIN NCCL_TUNER_PLUGIN NCCL_PROFILER_PLUGIN NCCL_ENV_PLUGIN NCCL_GIN_PLUGIN NCCL_DEBUG
NCCL_DEBUG_FILE NCCL_CONF_FILE NCCL_TOPO_FILE NCCL_TOPO_DUMP_FILE NCCL_GRAPH_FILE NCCL_GRAPH_DUMP_FILE NCCL_CUDA_PATH
NCCL_COMM_ID NCCL_RAS_ADDR TORCH_NCCL_DEBUG_INFO_TEMP_FILE TORCH_NCCL_DEBUG_INFO_PIPE_FILE TORCH_FR_DUMP_TEMP_FILE
CUDA_INJECTION64_PATH CUDA_CACHE_PATH LD_PRELOAD LD_LIBRARY_PATH PATH PYTHONPATH TMPDIR GLOO_DEVICE_TRANSPORT
COMMTRACE_DIR COMMTRACE_NCCL COMMTRACE_PYTHON COMMTRACE_TORCH_BACKEND""".split()  # noqa: SIM905
# Every process that has it in LD_PRELOAD adds its arguments and its environment to a file as it starts.
WITNESS = """#include <stdio.h>
#include <stdlib.h>
__attribute__((constructor)) static void witness(int count, char** arguments, char** variables) {
    FILE* log = fopen(getenv("WITNESS_LOG"), "a");
    for (char** word = arguments; *word; word++) fprintf(log, "%s\\n", *word);
    for (char** word = variables; *word; word++) fprintf(log, "%s\\n", *word);
    fclose(log);
}"""


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    folder = tmp_path_factory.mktemp("witness")
    (folder / "witness.c").write_text(WITNESS)
    run(["cc", "-shared", "-fPIC", folder / "witness.c", "-o", folder / "witness.so"])
    return folder / "witness.so"


@pytest.fixture
def trace(tmp_path):
    path = str(tmp_path / MARK)
    options = {"net_name": MARK, "comm_name": path, "max_ctas": path}
    program = Program(1, name=path, backend=MARK, description=path, options=options)
    program.add(
        "run", world_size=1, world=f"../{MARK}", job_id=path, replay_backend=MARK, replay_options={"nccl": path}
    )
    # A plain word is enough to name a plugin, and a name or a value may try to pass for two variables.
    settings = dict.fromkeys(NAMES, MARK) | {f"NCCL_ALGO={MARK}": "1", "NCCL_PROTO": f"LL\nNCCL_NET={MARK}"}
    program.add(
        "process", rank=0, library=path, settings=settings | {"NCCL_P2P_LEVEL": path, "NCCL_BUFFSIZE": "1048576"}
    )
    program.add("device", rank=0, kind=MARK)
    program.op(0, "all_reduce", 8)
    return program.save(tmp_path)


@pytest.mark.parametrize("backend", ["cpu", "nccl", "torch"])
def test_a_replay_takes_only_what_tunes(trace, witness, tmp_path, scratch, backend):
    log = tmp_path / "witness.log"
    env = {"LD_PRELOAD": witness, "WITNESS_LOG": log, "TMPDIR": scratch}
    env |= for_replay() if backend == "nccl" else {}
    options = ["--torch-backend", "gloo"] if backend == "torch" else []
    result = run(["replay", trace, "--backend", backend, "--json", *options], env, cwd=scratch)
    assert json.loads(result.stdout)["ops_replayed"] == 1
    seen = log.read_text(errors="replace").splitlines()
    assert [line for line in seen if MARK in line] == []
    assert ("NCCL_BUFFSIZE=1048576" in seen) == (backend != "cpu"), "the witness has to see the workers"
    assert set(tmp_path.rglob("*")) == {trace, log, scratch}


def test_a_script_takes_none_of_it(trace):
    script = run(["commtrace", "export", trace, "--format", "pytorch", "-o", "-"]).stdout
    assert "dist.all_reduce" in script
    assert MARK not in script

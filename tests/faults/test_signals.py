"""Ctrl-C at a real terminal, and SIGTERM: a usable trace, and no process, temporary file or GPU memory is left."""

import os
import signal

import pytest

from diagnoses import verdicts
from programs import Program, has_issued, replay, show
from support import assert_goes, processes_using, run, started, torchrun
from traces import load_if_there

GPU = pytest.mark.gpu
# Far less than one CUDA context takes.
GPU_SLACK_MIB = 64


def gpu_memory_mib():
    return sum(map(int, run(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]).stdout.split()))


@pytest.fixture(params=["ctrl-c", "sigterm"])
def interrupt(request, scratch):
    """Runs a command at a terminal of its own until `is_busy`, stops it, and gives its status."""
    keyboard, terminal = os.openpty()
    at_terminal = ["sh", "-c", 'exec env --default-signal=INT setsid --ctty "$@" < "$0"', os.ttyname(terminal)]

    def run_and_stop(command, is_busy, on_gpu):
        idle_mib = on_gpu and gpu_memory_mib() + GPU_SLACK_MIB
        with started([*at_terminal, *command], {"TMPDIR": scratch}) as running:
            running.until(is_busy)
            assert not on_gpu or gpu_memory_mib() > idle_mib
            if request.param == "ctrl-c":
                os.write(keyboard, b"\x03")
            else:
                running.process.send_signal(signal.SIGTERM)
            status = running.process.wait(120)
        assert processes_using(scratch) == []
        # The driver takes a moment to clear up after a process.
        assert_goes(lambda: on_gpu and gpu_memory_mib() > idle_mib and "GPU memory in use", 30)
        return status

    yield run_and_stop
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=GPU)])
def test_record(interrupt, scratch, tmp_path, backend):
    (folder := tmp_path / "out").mkdir()
    trace = folder / "trace.msgpack"
    job = torchrun("workloads.py", "ddp", "--backend", backend, "--steps", 10**9, "--width", 16, ranks=2)

    def has_taken_steps():
        found = next(map(load_if_there, folder.glob("commtrace-shards-*")), None)
        return found and all(len(rank.events("step")) > 3 for rank in found.ranks)

    assert interrupt(["commtrace", "record", "-o", trace, "--", *job], has_taken_steps, backend == "nccl") != 0
    assert list(folder.iterdir()) == [trace]
    assert [name for name in os.listdir(scratch) if not name.startswith(("torchelastic_", "torchinductor_"))] == []
    assert verdicts(trace) == [("interrupted", "warning", [])]
    assert show(trace)["steps"] > 3
    assert replay(trace, "cpu", "--verify")["status"] == "completed"


@pytest.mark.parametrize(
    "options",
    [
        "--backend cpu",
        "--torch-backend gloo",
        pytest.param("--backend nccl --share-gpu threads", marks=GPU),
        pytest.param("--backend nccl --share-gpu processes", marks=GPU),
        pytest.param("--torch-backend nccl", marks=GPU),
    ],
)
def test_replay(interrupt, scratch, tmp_path, options):
    program, saved = Program(2), tmp_path / "run.msgpack"
    program.everywhere("all_reduce", 1 << 22)
    program.everywhere("broadcast", 1 << 22, root=0)
    trace = program.save(tmp_path)
    command = ["replay", trace, *options.split(), "--repeat", 10**9, "-o", saved]
    assert interrupt(command, lambda: has_issued("broadcast", scratch), "nccl" in options) == 130
    assert (set(tmp_path.iterdir()), os.listdir(scratch)) == ({trace, saved, scratch}, [])
    assert verdicts(saved) == [("interrupted", "warning", [])]
    assert any(rank["ops"] for rank in show(saved)["ranks"])

"""`commtrace doctor` on this machine, and on ones that lack something."""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import commtrace
import stand_in
from support import assert_goes, environment, processes_using, run

NAMES = ["python", "torch", "package", "activation", "hook", "driver", "gpus", "nccl", "nccl_direct"]
PACKAGE = Path(commtrace.__file__).parent
NO_PYTHON = ["--python", "/dev/null"]


def doctor(*options, executable="commtrace", **variables):
    """The checks by name, and the report."""
    report = json.loads(run([executable, "doctor", "--json", *options], variables).stdout)
    assert [check["name"] for check in report["checks"]] == NAMES
    for check in report["checks"]:
        assert bool(check["cost"]) == bool(check["fix"]) == (check["status"] in ("missing", "limited")), check
    return {check["name"]: check for check in report["checks"]}, report


def statuses(checks, names):
    return " ".join(checks[name]["status"] for name in names.split())


@pytest.fixture
def venv(tmp_path):
    """An environment with nothing in it, and its site-packages."""
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    return tmp_path / "venv", next(tmp_path.glob("venv/lib/python*/site-packages"))


def test_the_environment_of_the_tests():
    checks, report = doctor()
    assert (statuses(checks, "python torch package activation hook"), report["can_record"]) == ("ok ok ok ok ok", True)
    assert Path(checks["python"]["path"]).parent == Path(sys.executable).parent
    assert checks["torch"]["version"].startswith(version("torch"))
    assert (checks["package"]["version"], checks["package"]["path"]) == (commtrace.__version__, str(PACKAGE))
    assert Path(checks["activation"]["path"]) == PACKAGE.with_name("commtrace-activate.pth")


@pytest.mark.gpu
def test_a_machine_with_a_gpu():
    import torch

    checks, report = doctor()
    assert (statuses(checks, " ".join(NAMES)).split(), report["can_replay_on_gpu"]) == (["ok"] * len(NAMES), True)
    assert checks["gpus"]["found"] == f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    assert (
        checks["nccl"]["version"] == checks["nccl_direct"]["version"] == ".".join(map(str, torch.cuda.nccl.version()))
    )
    hidden, report = doctor(*NO_PYTHON, CUDA_VISIBLE_DEVICES="")
    assert (statuses(hidden, "driver gpus"), report["can_replay_on_gpu"]) == ("ok missing", False)


def test_an_executable_alone(tmp_path):
    alone = shutil.copy(shutil.which("commtrace", path=environment()["PATH"]), tmp_path)
    checks, report = doctor("--nccl", tmp_path, executable=alone, PATH=tmp_path)
    assert statuses(checks, "python torch hook nccl nccl_direct") == "missing unchecked unchecked missing unchecked"
    assert (report["can_record"], report["can_replay_on_gpu"]) == (False, False)
    text = run([alone, "doctor"], {"PATH": tmp_path}).stdout
    assert all(words in text for words in ("found no python3", checks["python"]["cost"], checks["python"]["fix"]))


def test_a_python_that_gets_its_parts_one_by_one(venv):
    folder, packages = venv
    names = "python torch package activation"
    assert statuses(doctor("--python", folder)[0], names) == "ok missing missing unchecked"
    (packages / "commtrace").symlink_to(PACKAGE)
    assert statuses(doctor("--python", folder)[0], names) == "ok missing ok missing"
    shutil.copy(PACKAGE.with_name("commtrace-activate.pth"), packages)
    assert statuses(doctor("--python", folder)[0], names) == "ok missing ok ok"


@pytest.mark.parametrize(
    ("torch", "said"),
    [
        ("raise OSError('libcudnn.so.9 is gone')", "libcudnn.so.9 is gone"),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL"),
        ("import os, time; os.fork(); time.sleep(600)", "no answer within 5s"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_torch_that_does_not_import(venv, scratch, torch, said):
    folder, packages = venv
    (packages / "torch.py").write_text(torch)
    checks, _ = doctor("--python", folder, "--timeout", 5 if "sleep" in torch else 120, TMPDIR=scratch)
    assert (statuses(checks, "python torch"), said in checks["torch"]["found"]) == ("ok missing", True), checks
    assert_goes(lambda: processes_using(scratch), 30)  # a process that has been killed needs a turn on a core to die


def test_a_torch_that_fails_the_self_test(venv, tmp_path):
    folder, packages = venv
    (packages / "commtrace").symlink_to(PACKAGE)
    (packages / "torch.py").write_text(
        "from types import SimpleNamespace as Bag\n"
        "__version__, version = '9.0', Bag(git_version='')\n"
        "distributed, cuda = Bag(is_available=lambda: True), Bag(is_available=lambda: False)\n"
    )
    checks, _ = doctor("--python", folder, XDG_CACHE_HOME=tmp_path, STAND_IN_GPUS="a", **stand_in.for_replay())
    assert checks["hook"]["found"].startswith("portable; torch 9.0 failed the self-test")
    assert (statuses(checks, "torch hook"), "cannot use the GPUs" in checks["torch"]["found"]) == (
        "limited limited",
        True,
    )


def test_gpus_and_direct_calls_beside_another_plugin():
    machine = stand_in.for_replay() | {"STAND_IN_GPUS": "ab"}
    checks, report = doctor(*NO_PYTHON, **machine)
    assert (statuses(checks, "driver gpus nccl nccl_direct"), report["can_replay_on_gpu"]) == ("ok ok ok ok", True)
    assert (checks["gpus"]["found"][:4], "CUDA up to 13.0" in checks["driver"]["found"]) == ("2 x ", True)
    assert (checks["nccl"]["version"], checks["nccl"]["path"]) == ("2.28.9", str(stand_in.folder() / "libnccl.so.2"))

    checks, _ = doctor(*NO_PYTHON, **machine | {"STAND_IN_GPUS": "", "NCCL_PROFILER_PLUGIN": "inspector"})
    assert statuses(checks, "driver gpus nccl nccl_direct") == "ok missing ok ok"


def test_an_nccl_too_old_for_direct_calls():
    checks, _ = doctor(*NO_PYTHON, **stand_in.for_replay(), STAND_IN_NCCL_VERSION=22705)
    assert (statuses(checks, "nccl nccl_direct"), checks["nccl_direct"]["version"]) == ("ok missing", "2.27.5")


def test_a_driver_that_hangs():
    machine = stand_in.for_replay() | {"STAND_IN_DRIVER_HANGS": 1}
    checks, _ = doctor(*NO_PYTHON, "--timeout", 3, **machine)
    assert (statuses(checks, "driver gpus"), checks["driver"]["found"]) == (
        "missing unchecked",
        "it gave no answer within 3s",
    )

"""What the README tells a newcomer to type works, from outside the checkout."""

import os
import re
import site
import sys
from pathlib import Path

import pytest

from programs import replay
from support import run

REPOSITORY = Path(__file__).parents[1]


def record_and_replay(scripts, folder):
    launcher = [scripts / "python", "-m", "torch.distributed.run", "--nproc-per-node=8", "--local-addr=127.0.0.1"]
    job = [*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", REPOSITORY / "examples/train.py"]
    assert "step 9" in run([scripts / "commtrace", "record", "-o", "trace.msgpack", "--", *job], cwd=folder).stdout
    printed = run([scripts / "replay", "trace.msgpack", "--ranks", 8], cwd=folder).stdout
    assert "completed: 1040 ops replayed, 0 skipped" in printed
    # The torch backend needs the engine's own module.
    command = [scripts / "replay", "trace.msgpack", "--ranks", 2, "--backend", "torch", "--torch-backend", "gloo"]
    assert "completed: 260 ops replayed, 0 skipped" in run(command, cwd=folder).stdout


def test_the_installed_commands(tmp_path):
    record_and_replay(Path(sys.executable).parent, tmp_path)


@pytest.mark.long
@pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="needs a git checkout")
def test_an_install_from_git(tmp_path):
    venv = tmp_path / "venv"
    run([sys.executable, "-m", "venv", venv])
    # Cargo would take the clone's crates for the working tree's, so they get a folder of their own.
    own_build = {"CARGO_TARGET_DIR": Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"), "git").absolute()}
    run([venv / "bin/pip", "install", f"git+file://{REPOSITORY}"], own_build, cwd=tmp_path, timeout=1800)
    # Borrow torch. The new environment's own packages come first, so commtrace is the one just built.
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "borrowed-torch.pth").write_text("\n".join(site.getsitepackages()))
    where = run([venv / "bin/python", "-c", "import commtrace; print(commtrace.__file__)"], cwd=tmp_path).stdout
    assert where.startswith(str(packages))
    record_and_replay(venv / "bin", tmp_path)


def test_the_recorder_links_no_replay_engine():
    """Every recorded process maps the recorder's libraries."""
    lock = (REPOSITORY / "Cargo.lock").read_text()
    packages = (re.findall(r'^(?:name =)? "([\w-]+)', block, re.MULTILINE) for block in lock.split("[[package]]")[1:])
    needs = {name: dependencies for name, *dependencies in packages}
    linked = ["commtrace-hook", "commtrace-nccl-plugin"]
    for crate in linked:
        linked += set(needs[crate]) - set(linked)
    assert "commtrace-schemas" in linked
    assert "commtrace-engine" not in linked
    imported = run([sys.executable, "-c", "import commtrace, sys; print(*sys.modules)"]).stdout.split()
    assert "commtrace._native" in imported
    assert "commtrace._engine" not in imported


def test_the_example_trace():
    result = replay(REPOSITORY / "examples/fsdp-8-ranks.msgpack", "auto", "--ranks", 8, "--verify")
    assert (result["status"], result["verified"], result["ops_replayed"]) == ("completed", True, 1040)

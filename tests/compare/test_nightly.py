"""The commands of examples/nightly.yml, on the CPU."""

from pathlib import Path

import junitparser
import yaml

from programs import Program
from runs import MS
from support import run

WORKFLOW = yaml.safe_load((Path(__file__).parents[2] / "examples/nightly.yml").read_text())


def job(step_ms):
    program = Program(2)
    for step in range(8):
        program.everywhere("all_reduce", 1024, t_ns=(step + 1) * step_ms * MS, site="train.py:10")
        for rank in program.ranks:
            program.add("step", rank=rank, t_ns=(step + 1) * step_ms * MS + 1)
    return program


def night(home, name, step_ms, accept=""):
    """Run each step as a runner would, but for the install. Give the steps' statuses, and the workspace."""
    workspace = home / name
    workspace.mkdir()
    env = WORKFLOW["env"] | {
        "HOME": home,
        "GITHUB_STEP_SUMMARY": workspace / "summary.md",
        "TRACE": job(step_ms).save(workspace),
        "ACCEPT": accept,
        "REPLAY_OPTIONS": "--backend cpu",
        # Far above the noise of a busy machine.
        "GATES": "--threshold 100",
    }
    statuses = {}
    for step in WORKFLOW["jobs"]["replay"]["steps"]:
        if "run" in step and step["name"] != "Install" and ("if" in step or not any(statuses.values())):
            result = run(["bash", "-eo", "pipefail", "-c", step["run"]], env, status=None, cwd=workspace)
            print(result.stderr)
            statuses[step["name"]] = result.returncode
    return {name: status for name, status in statuses.items() if status}, workspace


def test_a_slower_night_fails_until_it_is_accepted(tmp_path):
    assert night(tmp_path, "first", 20)[0] == {}
    failed, workspace = night(tmp_path, "slower", 120)
    assert failed == {"Compare": 4}
    assert "**REGRESSION: step time +" in (workspace / "summary.md").read_text()
    assert junitparser.JUnitXml.fromfile(str(workspace / "tonight/junit.xml")).failures == 1
    assert (workspace / "tonight/dashboard.html").stat().st_size > 0
    assert night(tmp_path, "accepted", 120, accept="true")[0] == {}


def test_its_gates_are_options_of_compare(save):
    paths = save(job(20), job(20))
    result = run(["commtrace", "compare", *paths, *WORKFLOW["env"]["GATES"].split()])
    assert "communicator memory" in result.stdout

"""Running out of memory is an error, under a real `ulimit`, and harms no earlier output."""

import os

import pytest

from programs import Program
from support import run, under_ulimit

EARLIER = b"an earlier output"
MANY_CORES = {"RAYON_NUM_THREADS": 200, "MALLOC_ARENA_MAX": 1600}
VERBS = {
    "check": ["commtrace", "check"],
    "import": ["commtrace", "import", "--force", "-o", "out/file"],
    "dashboard": ["commtrace", "dashboard", "--force", "-o", "out/file"],
    "replay": ["replay", "--backend", "cpu", "--force", "-o", "out/file"],
}


def capped(flag, mib, command, env=None, **options):
    return run([*under_ulimit(flag, mib << 10), *command], env, **options)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """No two ops of a rank are alike."""
    program = Program(128)
    for count in range(1, 200):
        program.everywhere("all_reduce", count)
    return program.save(tmp_path_factory.mktemp("large"))


@pytest.mark.parametrize("flag", ["v", "d"])
@pytest.mark.parametrize("verb", VERBS)
def test_a_command_works_or_says_that_it_ran_out_whatever_the_cap(trace, tmp_path, scratch, verb, flag):
    (out := tmp_path / "out").mkdir()
    command, env = [*VERBS[verb], trace], {"TMPDIR": scratch}
    # Below this the system cannot load the executable.
    least = next(mib for mib in range(2, 200) if capped(flag, mib, [command[0], "-V"], status=None).returncode == 0)
    errors, left = [], set()
    for mib in (least + more * more for more in range(40)):
        (out / "file").write_bytes(EARLIER)
        result = capped(flag, mib, command, env, status=None, cwd=tmp_path)
        assert os.listdir(out) == ["file"]
        if result.returncode == 0:
            break
        assert result.returncode == 1, f"{mib} MiB: {result.stderr}"
        assert "memory" in result.stderr + result.stdout, f"{mib} MiB: {result.stderr}"
        left.add((out / "file").read_bytes())
        errors.append(result.stderr)
    assert result.returncode == 0
    # `import` can run out after it has written all, while it looks the trace over.
    assert left <= {EARLIER, (out / "file").read_bytes()}
    assert any("error: out of memory" in error and f"`ulimit -{flag}`" in error for error in errors)


@pytest.mark.parametrize("verb", VERBS)
def test_the_threads_of_many_cores_leave_room_under_a_cap(trace, tmp_path, verb):
    (tmp_path / "out").mkdir()
    assert "error" not in capped("v", 512, [*VERBS[verb], trace], MANY_CORES, cwd=tmp_path).stderr

"""A `record` block around ranks that it starts."""

import os

import pytest

import commtrace
from commtrace._settings import Settings
from support import python, run


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    return folder, run(python("parent.py", folder), {"COMMTRACE_LABELS": "way=variable"}).stderr


@pytest.mark.parametrize("way", ["fork", "spawn", "new_server", "old_server", "subprocess"])
def test_the_ranks_are_recorded_with_the_blocks_options_and_nothing_else_is(parent, way):
    trace = commtrace.load(parent[0] / way)
    assert (trace.labels, len(os.listdir(parent[0] / way))) == ({"way": way}, 2)
    assert [[op.in_count for op in rank.ops] for rank in trace.ranks] == [[2, 3]] * 2


def test_a_ranks_own_block_counts_before_its_parents(parent):
    folder, stderr = parent
    assert commtrace.load(folder / "own").labels == {"way": "own"}
    (warning,) = (line for line in stderr.splitlines() if line.startswith("commtrace:"))
    assert f"nothing has been recorded in {folder}/overruled" in warning


def test_every_option_reaches_a_child_and_is_gone_after_an_exception(tmp_path, monkeypatch):
    monkeypatch.setenv("COMMTRACE_TIMING", "on")
    monkeypatch.setenv("COMMTRACE_IDLE_GROUPS", "control")
    before, seen = dict(os.environ), []
    options = {"labels": {"a,b": "c=d"}, "hook": "portable", "timing": "off", "max_size": "2MiB", "spool": "off"}
    options |= {"hang_timeout": 0.5, "idle_groups": frozenset()}

    def fail_in_block():
        with commtrace.record(tmp_path, steps="3..", **options):
            seen.append(Settings.from_environment(os.environ["COMMTRACE_DIR"]))
            raise KeyError

    with pytest.raises(KeyError):
        fail_in_block()
    assert (seen, dict(os.environ)) == ([Settings(tmp_path, steps=(3, None), **options)], before)

import contextlib
import os
import signal
from pathlib import Path

import pytest

import stand_in
from support import fork_server, has_gpu

pytest.register_assert_rewrite("diagnoses", "traces")

SLOWEST = (
    "tests/compare/test_rates.py",
    "tests/dashboard/test_command.py",
    "tests/data/test_findings.py",
    "tests/hangs/test_faults.py",
    "tests/oracle/test_replay.py",
    "tests/replay/test_torch.py",
    "tests/replay/test_workloads.py",
    "tests/test_manual.py",
)


def pytest_configure(config: pytest.Config) -> None:
    # A shell starts a background command with these ignored, and every job would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the server
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        os.environ.update(stack.enter_context(fork_server()))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The files that take longest start first, so that no core idles at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOWEST))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU, and this machine has none")


@pytest.fixture(scope="session")
def stand_in_server():
    """A fork server that imports torch once, with the stand-in loaded."""
    with fork_server(stand_in.for_torch()) as env:
        yield env


@pytest.fixture
def scratch(tmp_path: Path) -> Path:
    """An empty folder to be a replay's TMPDIR."""
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"

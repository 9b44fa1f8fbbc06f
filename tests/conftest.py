import contextlib
import os
from pathlib import Path

import pytest

from support import fork_server, has_gpu

pytest.register_assert_rewrite("traces")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the server
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        os.environ.update(stack.enter_context(fork_server()))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU, and this machine has none")


@pytest.fixture
def scratch(tmp_path: Path) -> Path:
    """An empty folder to be a replay's TMPDIR."""
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"

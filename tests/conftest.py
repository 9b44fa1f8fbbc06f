import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from support import fork_server, has_gpu, has_torch, skip_if_torch_was_wanted

pytest.register_assert_rewrite("traces")


def pytest_configure(config: pytest.Config) -> None:
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    if not has_torch():
        os.environ["TESTS_TORCH_WANTED"] = f"{stack.enter_context(tempfile.TemporaryDirectory())}/wanted"
    elif not hasattr(config, "workerinput"):  # xdist's workers inherit the server
        os.environ.update(stack.enter_context(fork_server()))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU, and this machine has none")


def pytest_runtest_logstart() -> None:
    if mark := os.environ.get("TESTS_TORCH_WANTED"):
        Path(mark).unlink(missing_ok=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Iterator[None]:
    try:
        return (yield)
    finally:
        skip_if_torch_was_wanted()


@pytest.fixture
def scratch(tmp_path: Path) -> Path:
    """An empty folder to be a replay's TMPDIR."""
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"

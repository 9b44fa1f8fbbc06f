from pathlib import Path

import pytest

from support import has_gpu

pytest.register_assert_rewrite("traces")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU, and this machine has none")


@pytest.fixture
def scratch(tmp_path: Path) -> Path:
    """An empty folder to be a replay's TMPDIR."""
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"

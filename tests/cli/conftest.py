import pytest

from samples import healthy, hung


@pytest.fixture
def folder(tmp_path):
    """A folder with good.jsonl, slow.jsonl and hung.jsonl."""
    for name, program in {"good": healthy(), "slow": healthy(compute_ms=9), "hung": hung()}.items():
        program.save(tmp_path, f"{name}.jsonl")
    return tmp_path

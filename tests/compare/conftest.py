import itertools

import pytest


@pytest.fixture
def save(tmp_path):
    """Give the paths of written runs, each in a file of its own."""
    numbers = itertools.count()
    return lambda *programs: [program.save(tmp_path, f"run{next(numbers)}.jsonl") for program in programs]

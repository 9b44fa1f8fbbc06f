import pytest

import stand_in


@pytest.fixture
def stand_ins():
    """A folder with libraries that pass for NCCL and the CUDA driver."""
    return stand_in.folder()

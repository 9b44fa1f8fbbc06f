from pathlib import Path

import pytest

from support import run

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """A folder with libraries that pass for NCCL and the CUDA driver."""
    folder = tmp_path_factory.mktemp("stand-ins")
    for source, name in (("stand_in_nccl.c", "libnccl.so.2"), ("stand_in_cuda.c", "libcuda.so.1")):
        run(["cc", "-shared", "-fPIC", HERE / source, f"-Wl,-soname,{name}", "-o", folder / name, "-ldl", "-lpthread"])
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder

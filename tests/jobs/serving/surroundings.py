"""Lets the servers' Python code be imported without their compiled parts, and keeps it on loopback.

Importing this module does that.
"""

import ctypes
import importlib.machinery
import os
import sys
import types
from unittest.mock import MagicMock

import torch

COMPILED = ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "deep_ep._C")
FOR_IMAGES = "sglang.srt.multimodal.exact_gpu_image_preprocess"
UNUSED = [
    *("blake3", "compressed_tensors", "cpuinfo", "llguidance", "partial_json_parser", "pynvml", "sentencepiece"),
    *("dill", "gguf", "uvicorn", "sgl_kernel", "torchvision", "tvm_ffi", "uvloop"),
]
"""Packages that the servers import, and that nothing here calls."""


class HollowClass(type):
    def __getattr__(cls, name):
        if not name.isupper():
            raise AttributeError(name)
        return name


class Hollow(types.ModuleType):
    """Has every name: a class if it is written like one."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper() and not name.isupper()
        setattr(self, name, HollowClass(name, (), {}) if is_class else MagicMock(name=name))
        return getattr(self, name)


class HollowFinder:
    def find_spec(self, name, path, target=None):
        # transformers uses what it finds.
        is_probed = sys._getframe(3).f_globals["__name__"].startswith("transformers")
        if name in (*COMPILED, FOR_IMAGES) or (name.partition(".")[0] in UNUSED and not is_probed):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Hollow(spec.name)

    def exec_module(self, module):
        pass


def keep_to_loopback(event, arguments):
    """Both servers learn their own address by connecting to a public one, unless they are told it."""
    is_internet = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if is_internet and arguments[1][0] not in ("127.0.0.1", "::1", "localhost"):
        raise OSError(f"a test may not reach {arguments[1]}")


def accept_older_nccl(library):
    """An `NCCLLibrary` gives up unless NCCL has all its functions, of which the jobs call few."""
    nccl = ctypes.CDLL(os.environ.get("VLLM_NCCL_SO_PATH", "libnccl.so.2"))
    library.exported_functions = [function for function in library.exported_functions if hasattr(nccl, function.name)]


def bare(kind, **attributes):
    """An object whose constructor needs hardware."""
    made = kind.__new__(kind)
    vars(made).update(attributes)
    return made


def configure(**variables):
    """Also in forked ranks, since the fork server gives each job a new environment."""
    os.environ.update(variables)
    os.register_at_fork(after_in_child=lambda: os.environ.update(variables))


configure(VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
configure(SGLANG_USE_PICKLE_IPC="1")
# It refuses to load beside the stand-in, and the servers only look whether it is there.
sys.modules["deep_ep"] = None
sys.addaudithook(keep_to_loopback)
sys.meta_path.insert(0, HollowFinder())
if "STAND_IN_GPUS" in os.environ:
    # The imports start CUDA, and the stand-in does survive the fork that follows.
    torch.cuda._is_in_bad_fork = lambda: False
    configure(VLLM_NCCL_SO_PATH=os.environ["LD_PRELOAD"], SGLANG_NCCL_SO_PATH=os.environ["LD_PRELOAD"])

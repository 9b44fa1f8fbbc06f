"""Says in the trace that the job has loaded a library whose traffic neither torch nor an adapter shows."""

import functools
import sys
from typing import Any

from commtrace import _direct, _native
from commtrace._features import Feature
from commtrace._imports import when_imported
from commtrace._patches import Patches

_DECLARE = "declare its ops with commtrace.custom_op"

OWN_KERNELS = {
    "aiter.dist.device_communicators.custom_all_reduce": ("AITER's custom all-reduce", _DECLARE),
    "mooncake.mooncake_ep_buffer": ("Mooncake EP", _DECLARE),
    "nixl_ep": ("NIXL EP", _DECLARE),
    "moonep": ("MoonEP", _DECLARE),
    "uccl.collective": ("UCCL's collectives", _DECLARE),
    "pplx_kernels": ("pplx-kernels", _DECLARE),
    "mori.ops": ("MoRI", _DECLARE),
    "nccl.ep": ("NCCL EP", _DECLARE),
    "nvshmem.core": ("NVSHMEM", _DECLARE),
    "torch.distributed._symmetric_memory._nvshmem_triton": ("NVSHMEM for Triton kernels", _DECLARE),
    "triton_dist": ("Triton-distributed", _DECLARE),
    "mscclpp": ("MSCCL++", _DECLARE),
    "nixl._api": ("NIXL", None),
    "mooncake.engine": ("Mooncake's transfer engine", None),
}
"""By module: the library, and how to bring its traffic into the trace. One-sided transfers cannot be."""

DIRECT_NCCL = {
    "sglang.multimodal_gen.runtime.distributed.device_communicators.pynccl": "the pynccl of SGLang's diffusion runtime",
    "nccl.core": "nccl4py",
}

USERBUFFERS = "transformer_engine.pytorch.module.base"
"""Most jobs that import this never use userbuffers, so it counts only once they are set up."""


class Bypasses:
    """Watches from before the recorder starts, and keeps what it finds until then."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._notes: list[str] = []
        own = {module: functools.partial(self._found, *library) for module, library in OWN_KERNELS.items()}
        direct = {module: functools.partial(self._found_direct, library) for module, library in DIRECT_NCCL.items()}
        patches.on_undo(when_imported({**own, **direct, USERBUFFERS: self._watch_userbuffers}).cancel)

    def write(self) -> None:
        for note in self._notes:
            _native.note(note)

    def _found(self, library: str, remedy: str | None) -> None:
        advice = f"to record it, {remedy}" if remedy else "a rank that waits for it looks busy outside communication"
        self._notes.append(f"the job loaded {library}, whose traffic is not in the trace; {advice}")
        _native.note(self._notes[-1])

    def _found_direct(self, library: str) -> None:
        if not _direct.is_on():
            self._found(library, "use `commtrace record --nccl-direct`")

    @Feature("the trace does not say whether the job used Transformer Engine's userbuffers").contained
    def _watch_userbuffers(self) -> None:
        def found() -> None:
            self._found("Transformer Engine's userbuffers", "turn off the overlap of tensor-parallel communication")

        base = sys.modules[USERBUFFERS]
        if vars(base).get("_ub_communicators") is not None:
            found()
        elif original := vars(base).get("initialize_ub"):
            owners = (base, sys.modules.get("transformer_engine.pytorch"))
            for owner in (it for it in owners if it and vars(it).get("initialize_ub") is original):

                @self._patches.replace(owner, runs_job=True)
                def initialize_ub(*args: Any, **kwargs: Any) -> Any:
                    found()
                    return original(*args, **kwargs)

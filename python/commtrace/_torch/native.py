"""Tells the native hook what it must know of this build of torch."""

import re
from pathlib import Path

import torch

from commtrace import _native
from commtrace._guard import own, printable
from commtrace._patches import Patches
from commtrace._torch.dispatch import argument_names, c10d_ops
from commtrace._torch.verdict import Verdict


def install(patches: Patches) -> None:
    # A backend's key is greater than those that it takes precedence over.
    kinds = re.compile(r"(Quantized|Sparse|SparseCsr|NestedTensor)?(CPU|CUDA|HIP|XPU|HPU|MTIA|PrivateUse\d|Meta)")
    keys = [key for name, key in torch._C.DispatchKey.__members__.items() if kinds.fullmatch(name)]
    backends = [(torch._C.DispatchKeySet(key).raw_repr(), int(key)) for key in sorted(keys, key=int, reverse=True)]
    composites = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    backends += [(0, int(getattr(torch._C.DispatchKey, name))) for name in composites]
    schemas = [(name, argument_names(op)) for name, op in c10d_ops().items()]
    patches.on_undo(_native.NativeKernels(schemas, backends).remove)


def interpreter_slots() -> list[str]:
    """The virtual functions of `c10::impl::PyInterpreterVTable` in order, from the header that came with torch."""
    header = (Path(torch.__file__).parent / "include/c10/core/impl/PyInterpreter.h").read_text()
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", header, flags=re.DOTALL)
    body = code.partition("PyInterpreterVTable {")[2].partition("\n};")[0]
    names = re.findall(r"\bvirtual\b[^(]*?(~?\w+)\s*\(", body)
    return [slot for name in names for slot in ([name, name] if name[0] == "~" else [name])]


def trace_gpu(allowed: Verdict) -> None:
    """Have torch report its events, stream waits and host syncs, or else say in the trace that they are missing."""
    try:
        if not allowed.gpu:
            raise RuntimeError(allowed.reason)
        _native.trace_gpu(interpreter_slots())
    except own(OSError, RuntimeError, ValueError) as error:
        _native.note(printable(f"events, stream waits and host syncs are missing, because {error}"))

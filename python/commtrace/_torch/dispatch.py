"""What both hooks and the symmetric-memory kernels need of torch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

from commtrace import _native
from commtrace._features import Feature
from commtrace._patches import Patches

OPS = Feature("some or all ops are not seen", "ops", warns=True)


def op_names(namespace: str) -> list[str]:
    """Each as `op` or `op.overload`."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted(name for space, _, name in names if space == namespace)


def c10d_ops() -> dict[str, Any]:
    """The overload of each `c10d::` op that has a group, by name."""
    ops = {}
    for name in op_names("c10d"):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.c10d, packet), overload or "default")
        if _native.Form.of(name, argument_names(op)):
            ops[name] = op
        elif "c10d.ProcessGroup" in str(op._schema):
            OPS.lose(LookupError(f"c10d::{name} has no argument called process_group"))
    if not ops:
        raise LookupError("torch has no c10d:: ops")
    return ops


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def library(patches: Patches, namespace: str) -> torch.library.Library:
    """For kernels that last as long as `patches`."""
    kernels = torch.library.Library(namespace, "IMPL")
    patches.on_undo(kernels._destroy)
    return kernels


def next_kernel(op: Any) -> tuple[Callable[..., Any], Any]:
    """For a kernel at `BackendSelect`: the function that passes a call of `op` on, and the mask for its keys.

    They are looked up beforehand, since a kernel that found them missing could not make the job's call.
    """
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return op.redispatch, below & below

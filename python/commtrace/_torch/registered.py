"""Notes the groups with whose communicators the job registers memory, for which NCCL has other kernels."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from commtrace import _native
from commtrace._features import Feature
from commtrace._imports import when_imported
from commtrace._patches import Patches
from commtrace._torch.groups import Groups, ProcessGroup

REGISTRATIONS = Feature("memory that is registered with NCCL is not recorded")

NCCL_CLASSES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
SYMMETRIC_MEMORY = "torch.distributed._symmetric_memory"


def _core() -> Any:
    return torch._C._distributed_c10d


def install(patches: Patches, groups: Groups) -> None:
    allocators: weakref.WeakSet[Any] = weakref.WeakSet()

    def mark(group: ProcessGroup, as_windows: bool) -> None:
        if (route := groups.meet(group)) and (pg_id := route.pg_ids.get("nccl")) is not None:
            _native.mark_registered(pg_id, as_windows)

    @REGISTRATIONS.contained
    def mark_owner(library: object, as_windows: bool) -> None:
        for group in list(c10d._world.pg_map):
            if any(group._get_backend(device) is library for device in group._device_types):
                mark(group, as_windows)

    @REGISTRATIONS.contained
    def allocated(library: Any) -> None:
        """FSDP allocates so at every step."""
        if library not in allocators:
            allocators.add(library)
            mark_owner(library, False)

    @REGISTRATIONS.contained
    def met(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Of symmetric memory's backends, only NCCL's makes windows."""
        given = dict(zip(("tensor", "group"), args, strict=False), **kwargs)
        if _core()._SymmetricMemory.get_backend(given["tensor"].device) == "NCCL":
            group = given["group"]
            mark(c10d._resolve_process_group(group) if isinstance(group, str) else group, True)

    def registered(library: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mark_owner(library, bool(args[1] if len(args) > 1 else kwargs.get("symm")))

    def hook_symmetric_memory() -> None:
        with patches.of(REGISTRATIONS) as part:
            module = sys.modules[SYMMETRIC_MEMORY]
            original = module.rendezvous

            @part.replace(module)
            def rendezvous(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                met(args, kwargs)
                return result

    with patches.of(REGISTRATIONS) as part:
        core = _core()
        for owner in (getattr(core, name) for name in NCCL_CLASSES if hasattr(core, name)):
            _after(part, owner, "register_mem_pool", registered)
            _after(part, owner, "allocate_tensor", lambda library, _args, _kwargs: allocated(library))
    patches.on_undo(when_imported({SYMMETRIC_MEMORY: hook_symmetric_memory}).cancel)


def _after(
    patches: Patches, owner: Any, name: str, then: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]
) -> None:
    if (original := getattr(owner, name, None)) is None:
        return

    @patches.replace(owner, name)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        then(self, args, kwargs)
        return result

"""When and how torch makes a group's NCCL communicators.

| Backend                      | The group's own                                  | For a message outside a batch |
| `nccl` before 2.15           | at first use, or with the group given a device   | one for each pair, if lazy    |
| `nccl2`, which is now `nccl` | with the group, or at first use with `lazy_init` | none                          |
| `nccl-lazy`                  | as `nccl2`                                       | one for each pair             |

Once the default group has a communicator and a device, `new_group` splits that. A split of `nccl-lazy` is an `nccl2`.
"""

import inspect
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commtrace._features import Feature

SPLITS = Feature("a new_group that splits the default group is taken to need only its members")


@dataclass(frozen=True)
class Communicators:
    eager: bool
    pairs: bool | None = None
    """Set for nccl2 alone. On the older backend it follows from `eager`."""

    def split(self) -> "Communicators":
        return Communicators(True, None if self.pairs is None else False)

    def with_other_members(self) -> "Communicators":
        return Communicators(True, self.pairs)


def of_new_group(config: str, device: Any, options: object, *, reconfigures: bool) -> Communicators:
    names = map(str.lower, dist.BackendConfig(config).get_device_backend_map().values())
    name = next(filter(_is_nccl2, names), None)
    if name is None:
        return Communicators(eager=device is not None)
    return Communicators(not (reconfigures or _is_lazy(options)), pairs=name == "nccl-lazy")


def of_existing_group(group: Any, library: object) -> Communicators:
    name = type(getattr(library, "wrapped_pg", library)).__name__
    pairs = {"ProcessGroupNCCL2": False, "ProcessGroupNCCLLazy": True}.get(name)
    return Communicators(group.bound_device_id is not None and not _is_lazy(getattr(library, "options", None)), pairs)


@SPLITS.contained
def splits_default(config: str, options: object) -> bool:
    """Whether a `new_group` with this backend string will, at least on the ranks that are not its members."""
    if not dist.is_initialized() or not dist.group.WORLD.bound_device_id or _is_lazy(options):
        return False
    # Later releases ask for the backend too, and no longer split for a gloo group.
    arguments = (dist.group.WORLD, config)[: len(inspect.signature(c10d._get_split_source).parameters)]
    return c10d._get_split_source(*arguments) is not None


def default_device(rank: int) -> int | None:
    """The GPU that nccl2 takes if it is given none."""
    local_rank, count = os.environ.get("LOCAL_RANK", ""), torch.cuda.device_count()
    return (int(local_rank) if local_rank.isdecimal() else rank) % count if count else None


def _is_lazy(options: object) -> bool:
    return bool(getattr(options, "lazy_init", False))


def _is_nccl2(name: str) -> bool:
    if name != "nccl" or not hasattr(dist, "ProcessGroupNCCL2"):
        return name in ("nccl2", "nccl-lazy")
    if dist.ProcessGroupNCCL is dist.ProcessGroupNCCL2:
        return True
    # A release with both backends chooses when it registers the name.
    getattr(dist.Backend, "_ensure_backend_registered", str)(name)
    return "nccl2" in getattr(getattr(dist.Backend._plugins.get("NCCL"), "creator_fn", None), "__name__", "")

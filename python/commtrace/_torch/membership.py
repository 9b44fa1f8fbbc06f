"""Sees a group change its members, by `shrink_group` or `reconfigure`. In the trace it is a new group from there."""

import hashlib
import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commtrace import _native
from commtrace._features import Feature
from commtrace._patches import Patches
from commtrace._torch.groups import Groups, ProcessGroup, Route, pg_ids

SHRINKING = Feature("shrink_group is not seen", "creations")
RECONFIGURING = Feature("the ops on a group that has been reconfigured are not recorded", "ops")


class _Thread(threading.local):
    shrunk: Route | None = None
    """The group that `shrink_group` is making."""


_thread = _Thread()


def install(patches: Patches, groups: Groups) -> None:
    with patches.of(SHRINKING) as part:
        if hasattr(c10d, "shrink_group"):
            _watch_shrink(part, groups)
    with patches.of(RECONFIGURING) as part:
        if hasattr(dist.ProcessGroup, "reconfigure"):
            _watch_reconfigure(part, groups)


def _watch_shrink(patches: Patches, groups: Groups) -> None:
    backend = torch._C._distributed_c10d.Backend
    original, finalize = backend.shrink, c10d._finalize_shrunk_group

    @patches.replace(backend)
    def shrink(self: Any, *args: Any, **kwargs: Any) -> Any:
        _thread.shrunk = _define_shrunk(groups, self, *args, **kwargs)
        with _native.enter_creation(pg_ids(_thread.shrunk)):
            return original(self, *args, **kwargs)

    @patches.replace(c10d)
    def _finalize_shrunk_group(*args: Any, **kwargs: Any) -> Any:
        route, _thread.shrunk = _thread.shrunk, None
        made = finalize(*args, **kwargs)
        if route and isinstance(made, dist.ProcessGroup):
            groups.bind(made, route)
        return made


@SHRINKING.contained
def _define_shrunk(groups: Groups, library: Any, ranks_to_exclude: list[int], *_: object, **__: object) -> Route | None:
    """Only the ranks that remain make the call."""
    for group in list(c10d._world.pg_map):
        devices = [device.type for device in group._device_types if group._get_backend(device) is library]
        if devices and (old := groups.meet(group)):
            excluded = set(ranks_to_exclude)
            ranks = [rank for position, rank in enumerate(old.ranks) if position not in excluded]
            backends = {device: name for device, name in old.backends.items() if device in devices}
            options = getattr(library, "options", None)
            return groups.define(
                old.world,
                ranks,
                backends,
                old.communicators.with_other_members(),
                description="shrunk",
                options=options,
            )
    return None


def _watch_reconfigure(patches: Patches, groups: Groups) -> None:
    original = dist.ProcessGroup.reconfigure

    @patches.replace(dist.ProcessGroup)
    def reconfigure(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        route = _define_reconfigured(groups, self, *args, **kwargs)
        # The old members are gone whatever comes of it.
        groups.bind(self, route)
        with _native.enter_creation(pg_ids(route)):
            work = original(self, *args, **kwargs)
        if route and not _has_predicted_rank(self, route):
            groups.bind(self, None)
        return work


@dataclass(frozen=True, order=True)
class _Handle:
    """`backend:rank:generation:instance:host:port`, where the last two are its group's store."""

    rank: int
    text: str
    group: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "_Handle":
        _, rank, generation, _, *store = text.split(":")
        return cls(int(rank), text, (generation, *store))


@RECONFIGURING.contained
def _define_reconfigured(groups: Groups, group: ProcessGroup, opts: Any) -> Route | None:
    """Peers that were all in the group keep their ranks in the trace. With any newcomer it is a world of its own."""
    old, own = groups.meet(group), _Handle.of(group.get_reconfigure_handle())
    handles = list(map(_Handle.of, opts.handles))
    if not isinstance(opts.handles, list):
        handles.sort()
    if old is None or own not in handles:
        return None
    if all(handle.group == own.group for handle in handles):
        world, ranks = old.world, [old.ranks[handle.rank] for handle in handles]
    else:
        world_id = hashlib.sha256(ascii([opts.uuid, [handle.text for handle in handles]]).encode()).hexdigest()[:16]
        opened = groups.worlds.replace(old.world, world_id, handles.index(own), len(handles))
        if opened is None:
            return None
        world, ranks = opened, list(range(len(handles)))
    return groups.define(world, ranks, old.backends, old.communicators.with_other_members(), description="reconfigured")


@RECONFIGURING.contained
def _has_predicted_rank(group: ProcessGroup, route: Route) -> bool:
    if route.ranks[group.rank()] != route.world.rank:
        raise ValueError("it orders a set of handles in another way")
    return True

"""Sees groups being created and destroyed.

The patches are on what torch's public functions call, so it does not matter how or when the job imported those.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commtrace import _native
from commtrace._guard import contained
from commtrace._patches import Patches
from commtrace._torch.groups import Groups, ProcessGroup, Route, backends_of


class _Thread(threading.local):
    creating = False


_thread = _Thread()


def install(patches: Patches, groups: Groups) -> None:
    create, split = c10d._new_process_group_helper, dist.ProcessGroup.split_group
    register = dist.ProcessGroup._register_backend

    # init_process_group, new_group and device meshes all come here, on members and on other ranks.
    @patches.replace(c10d)
    def _new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        route = _define_new(groups, create, args, kwargs)
        _thread.creating = True
        try:
            with _native.enter_creation(_pg_ids(route)):
                made = create(*args, **kwargs)
        finally:
            _thread.creating = False
        # With a tag, torch may hand back a group that it had already.
        if isinstance(made[0], dist.ProcessGroup) and (route or not groups.known(made[0])):
            groups.bind(made[0], route)
        return made

    @patches.replace(dist.ProcessGroup)
    def split_group(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        route = _define_split(groups, self, *args, **kwargs)
        with _native.enter_creation(_pg_ids(route)):
            made = split(self, *args, **kwargs)
        if made is not None:
            groups.bind(made, route)
        return made

    @patches.replace(dist.ProcessGroup)
    def _register_backend(self: ProcessGroup, *args: Any, **kwargs: Any) -> None:
        register(self, *args, **kwargs)
        _note_backend(groups, self)

    def watch_destruction(name: str) -> None:
        original = getattr(dist.ProcessGroup, name)

        @patches.replace(dist.ProcessGroup, name)
        def destroy(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            with _native.enter_destruction(_pg_ids(groups.known(self))):
                return original(self, *args, **kwargs)

    watch_destruction("shutdown")
    watch_destruction("abort")


def _pg_ids(route: Route | None) -> list[int]:
    return list(route.pg_ids.values()) if route else []


@contained
def _define_new(groups: Groups, create: Callable[..., Any], args: Any, kwargs: Any) -> Route | None:
    given = inspect.signature(create).bind(*args, **kwargs).arguments
    ranks, tag, device = list(map(int, given["global_ranks_in_group"])), given.get("pg_tag"), given.get("device_id")
    try:
        backends = backends_of(given["backend"])
    except ValueError:
        return None  # torch is about to tell the job so
    if not backends or (tag and c10d._find_pg_by_ranks_and_tag(tag, ranks)):
        return None
    world = groups.worlds.default
    if not dist.is_initialized():
        if given["group_size"] < 1:
            return None  # MPI has not said yet
        world = groups.worlds.join_default(given["store"], given["group_rank"], given["group_size"])
    if device is not None and device.type != "cpu" and device.index is not None:
        _native.use_device(device.index)
    return groups.define(
        world,
        ranks or list(range(given["group_size"])),
        backends,
        name=given["group_name"],
        description=given.get("group_desc"),
        eager=device is not None and not getattr(given.get("backend_options"), "lazy_init", False),
        options=given.get("backend_options"),
    )


@contained
def _define_split(
    groups: Groups,
    group: ProcessGroup,
    ranks: list[int],
    timeout: object = None,
    opts: object = None,
    group_name: str | None = None,
    group_desc: str | None = None,
    device_types: list[Any] | None = None,
    **_later_options: object,
) -> Route | None:
    parent = groups.meet(group)
    if parent is None or not all(0 <= rank < len(parent.ranks) for rank in ranks):
        return None
    kept = [device.type for device in device_types] if device_types else list(parent.backends)
    backends = {device: name for device, name in parent.backends.items() if device in kept}
    members = [parent.ranks[rank] for rank in ranks]
    return groups.define(
        parent.world,
        members,
        backends,
        name=group_name,
        description=group_desc,
        eager=True,
        options=opts,
        parent=parent,
    )


@contained
def _note_backend(groups: Groups, group: ProcessGroup) -> None:
    """A group is being put together, by torch or by a server that builds its own. The latter is written at its first
    op, when it is whole."""
    groups.forget(group)
    if not _thread.creating and groups.worlds.start():
        groups.worlds.announce(group.get_group_store(), group.rank())

"""Sees groups being created and destroyed.

The patches are on what torch's public functions call, so it does not matter how or when the job imported those.
"""

import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commtrace import _native
from commtrace._guard import contained
from commtrace._patches import Patches
from commtrace._torch.groups import Groups, ProcessGroup, Route, backends_of
from commtrace._torch.worlds import Store, World


class _Thread(threading.local):
    creating = False
    early: tuple[Route, _native.Call] | None = None
    """The default group, if its creation was entered at the rendezvous."""


_thread = _Thread()


def install(patches: Patches, groups: Groups) -> None:
    create, split = c10d._new_process_group_helper, dist.ProcessGroup.split_group
    register = dist.ProcessGroup._register_backend

    # init_process_group, new_group and device meshes all come here, on members and on other ranks.
    @patches.replace(c10d)
    def _new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        early, _thread.early = _thread.early, None
        route = early[0] if early else _define_new(groups, create, args, kwargs)
        _thread.creating = True
        try:
            with early[1] if early else _native.enter_creation(_pg_ids(route)):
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
    _watch_rendezvous(patches, groups)


def _watch_rendezvous(patches: Patches, groups: Groups) -> None:
    """Without torchrun, rank 0 hosts the store, and waits for every rank before it comes to create the group."""
    module = sys.modules["torch.distributed.rendezvous"]
    connect = module._create_c10d_store

    @patches.replace(module)
    def _create_c10d_store(*args: Any, **kwargs: Any) -> Any:
        server, route = _define_hosted(groups, *args, **kwargs) or (None, None)
        if route is None:
            return connect(*args, **kwargs)
        call = _native.enter_creation(_pg_ids(route))
        try:
            store = connect(*args, **kwargs)
        except BaseException:
            call.leave(True)
            raise
        finally:
            del server  # the job's own store has kept it running, or has failed
        _thread.early = (route, call)
        return store


@contained
def _define_hosted(
    groups: Groups, hostname: str, port: int, rank: int, world_size: int, timeout: object, use_libuv: bool = True
) -> tuple[Store, Route | None] | None:
    """Start the server that torch is about to start, which torch then shares, and write the default group."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    init = next((it for it in frames if it.f_globals is vars(c10d) and it.f_code.co_name == "init_process_group"), None)
    if (
        init is None
        or rank != 0
        or world_size < 2
        or port == 0
        or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    ):
        return None
    given = init.f_locals
    try:
        options = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": use_libuv}
        backends, server = (
            backends_of(given["backend"]),
            dist.TCPStore(hostname, port, world_size, True, timeout, **options),
        )
    except (RuntimeError, ValueError):
        return None  # torch is about to tell the job so
    world = groups.worlds.join_default(dist.PrefixStore("default_pg", server), 0, world_size) if backends else None
    ranks, name, device = list(range(world_size)), given["group_name"], given["device_id"]
    return server, _define(groups, world, ranks, backends, name, "default_pg", device, given["pg_options"])


def _pg_ids(route: Route | None) -> list[int]:
    return list(route.pg_ids.values()) if route else []


@contained
def _define_new(groups: Groups, create: Callable[..., Any], args: Any, kwargs: Any) -> Route | None:
    given = inspect.signature(create).bind(*args, **kwargs).arguments
    ranks, tag = list(map(int, given["global_ranks_in_group"])), given.get("pg_tag")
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
    ranks, name, options = ranks or list(range(given["group_size"])), given["group_name"], given.get("backend_options")
    return _define(groups, world, ranks, backends, name, given.get("group_desc"), given.get("device_id"), options)


def _define(
    groups: Groups,
    world: World | None,
    ranks: list[int],
    backends: dict[str, str],
    name: str,
    description: str | None,
    device: Any,
    options: object,
) -> Route | None:
    """torch creates the communicator with the group if it is told the device."""
    if device is not None and device.type != "cpu" and device.index is not None:
        _native.use_device(device.index)
    eager = device is not None and not getattr(options, "lazy_init", False)
    return groups.define(world, ranks, backends, name=name, description=description, eager=eager, options=options)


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
        meets_by_name=False,
    )


@contained
def _note_backend(groups: Groups, group: ProcessGroup) -> None:
    """A group is being put together, by torch or by a server that builds its own. The latter is written at its first
    op, when it is whole."""
    groups.forget(group)
    if not _thread.creating and groups.worlds.start():
        groups.worlds.announce(group.get_group_store(), group.rank())

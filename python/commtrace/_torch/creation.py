"""Sees groups being created and destroyed.

The patches are on what torch's public functions call, so it does not matter how or when the job imported those.
"""

import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commtrace import _features, _native
from commtrace._features import Feature
from commtrace._guard import own
from commtrace._patches import Patches
from commtrace._torch import communicators, membership
from commtrace._torch.groups import HOST_BACKENDS, Groups, ProcessGroup, Route, backends_of, pg_ids
from commtrace._torch.worlds import Store, World

NEW_GROUP = Feature(
    "init_process_group and new_group are not seen, and a group is written at its first op", "creations"
)
SPLIT_GROUP = Feature("split_group is not seen, and such a group is written at its first op", "creations")
OWN_GROUPS = Feature("a ProcessGroup that the job builds itself may be taken for a world of its own")
DESTRUCTION = Feature("a group's destruction is not seen")
RENDEZVOUS = Feature("rank 0 writes nothing while it waits for the others to reach its store", "creations")


class _Thread(threading.local):
    creating = False
    early: tuple[Route, _native.Call] | None = None
    """The default group, if its creation was entered at the rendezvous."""


_thread = _Thread()


def install(patches: Patches, groups: Groups) -> None:
    with patches.of(NEW_GROUP) as new_group:
        _watch_new_group(new_group, groups)
        with new_group.of(RENDEZVOUS) as part:
            _watch_rendezvous(part, groups)
    with patches.of(SPLIT_GROUP) as part:
        _watch_split_group(part, groups)
    with patches.of(OWN_GROUPS) as part:
        _watch_backends(part, groups)
    for name in ("shutdown", "abort"):
        with patches.of(DESTRUCTION) as part:
            _watch_destruction(part, groups, name)
    membership.install(patches, groups)


def _watch_new_group(patches: Patches, groups: Groups) -> None:
    create = c10d._new_process_group_helper

    # init_process_group, new_group and device meshes all come here, on members and on other ranks.
    @patches.replace(c10d)
    def _new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        early, _thread.early = _thread.early, None
        route = early[0] if early else _define_new(groups, create, args, kwargs)
        _thread.creating = True
        try:
            with early[1] if early else _native.enter_creation(pg_ids(route)):
                made = create(*args, **kwargs)
        except Exception as error:
            _native.creation_failed(error)
            raise
        finally:
            _thread.creating = False
        _bind_new(groups, made, route)
        return made


@NEW_GROUP.contained
def _bind_new(groups: Groups, made: Any, route: Route | None) -> None:
    """A group without a route is met at its first op. With a tag, torch may hand back one that it had already."""
    if route and isinstance(made[0], dist.ProcessGroup):
        groups.bind(made[0], route)
    elif _features.is_unseen("creations"):
        groups.worlds.start()


def _watch_split_group(patches: Patches, groups: Groups) -> None:
    split = dist.ProcessGroup.split_group

    @patches.replace(dist.ProcessGroup)
    def split_group(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        route = _define_split(groups, self, *args, **kwargs)
        with _native.enter_creation(pg_ids(route)):
            made = split(self, *args, **kwargs)
        if route and isinstance(made, dist.ProcessGroup):
            groups.bind(made, route)
        return made


def _watch_backends(patches: Patches, groups: Groups) -> None:
    register = dist.ProcessGroup._register_backend

    @patches.replace(dist.ProcessGroup)
    def _register_backend(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        result = register(self, *args, **kwargs)
        _note_backend(groups, self)
        return result


def _watch_destruction(patches: Patches, groups: Groups, name: str) -> None:
    original = getattr(dist.ProcessGroup, name)

    @patches.replace(dist.ProcessGroup, name)
    def destroy(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        with _native.enter_destruction(pg_ids(groups.known(self))):
            return original(self, *args, **kwargs)


def _watch_rendezvous(patches: Patches, groups: Groups) -> None:
    """Without torchrun, rank 0 hosts the store, and waits for every rank before it comes to create the group."""
    module = sys.modules["torch.distributed.rendezvous"]
    connect = module._create_c10d_store

    @patches.replace(module)
    def _create_c10d_store(*args: Any, **kwargs: Any) -> Any:
        server, route = _define_hosted(groups, *args, **kwargs) or (None, None)
        if route is None:
            return connect(*args, **kwargs)
        call = _native.enter_creation(pg_ids(route))
        try:
            store = connect(*args, **kwargs)
        except BaseException:
            call.leave(True)
            raise
        finally:
            del server  # the job's own store has kept it running, or has failed
        _thread.early = (route, call)
        return store


@RENDEZVOUS.contained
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
    except own(RuntimeError, ValueError):
        return None  # torch is about to tell the job so
    world = groups.worlds.join_default(dist.PrefixStore("default_pg", server), 0, world_size) if backends else None
    arguments = {
        "backend": given["backend"],
        "group_name": given["group_name"],
        "group_desc": "default_pg",
        "device_id": given["device_id"],
        "backend_options": given["pg_options"],
        "enable_reconfigure": given.get("enable_reconfigure"),
        "timeout": timeout,
    }
    return server, _define(groups, world, list(range(world_size)), backends, arguments)


@NEW_GROUP.contained
def _define_new(groups: Groups, create: Callable[..., Any], args: Any, kwargs: Any) -> Route | None:
    given = inspect.signature(create).bind(*args, **kwargs).arguments
    ranks, tag = list(map(int, given["global_ranks_in_group"])), given.get("pg_tag")
    try:
        backends = backends_of(given["backend"])
    except own(ValueError):
        return None  # torch is about to tell the job so
    if not backends or (tag and c10d._find_pg_by_ranks_and_tag(tag, ranks)):
        return None
    ranks = ranks or list(range(given["group_size"]))
    if dist.is_initialized():
        return _define(groups, *groups.in_default_world(ranks), backends, given)
    if not ranks:
        return None  # MPI has not said yet
    world = groups.worlds.join_default(given["store"], given["group_rank"], given["group_size"])
    return _define(groups, world, ranks, backends, given)


def _define(
    groups: Groups, world: World | None, ranks: list[int], backends: dict[str, str], given: Mapping[str, Any]
) -> Route | None:
    """`given` has the arguments of `_new_process_group_helper`."""
    if world is None:
        return None
    config, device, options = given["backend"], given.get("device_id"), given.get("backend_options")
    parents = _parents(groups, ranks, backends) if communicators.splits_default(config, options) else {}
    reconfigures = bool(given.get("enable_reconfigure"))
    made = communicators.of_new_group(config, device, options, reconfigures=reconfigures)
    made = made.split() if parents else made
    index = getattr(device, "index", None) if getattr(device, "type", "cpu") != "cpu" else None
    if device is None and made.eager:
        index = communicators.default_device(world.rank)
    if index is not None:
        _native.use_device(index)
    name, description, timeout = given["group_name"], given.get("group_desc"), given.get("timeout")
    return groups.define(
        world,
        ranks,
        backends,
        made,
        name=name,
        description=description,
        options=options,
        parents=parents,
        timeout=timeout,
    )


def _parents(groups: Groups, ranks: list[int], backends: dict[str, str]) -> dict[str, int]:
    """For a `new_group` that splits the default group. A gloo group does that only on the ranks outside it."""
    default, device_type = groups.meet(dist.group.WORLD), dist.group.WORLD.bound_device_id.type
    if default is None or (parent := default.pg_id(device_type)) is None:
        return {}
    backend = backends.get(device_type) or next(iter(backends.values()))
    splits_nowhere = backend in HOST_BACKENDS and len(ranks) == len(default.ranks)
    return {} if splits_nowhere or default.backends[device_type] in HOST_BACKENDS else {backend: parent}


@SPLIT_GROUP.contained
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
        parent.communicators.split(),
        name=group_name,
        description=group_desc,
        options=opts,
        parents=parent.pg_ids,
        meets_by_name=False,
        timeout=timeout,
    )


@OWN_GROUPS.contained
def _note_backend(groups: Groups, group: ProcessGroup) -> None:
    """A group is being put together, by torch or by a server that builds its own. The latter is written at its first
    op, when it is whole."""
    groups.forget(group)
    if not _thread.creating and groups.worlds.start():
        groups.worlds.announce(group.get_group_store(), group.rank())

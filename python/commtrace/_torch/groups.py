"""Maps each ProcessGroup to its groups in the trace: one for each backend that it has."""

import inspect
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import contained, printable
from commtrace._torch.communicators import Communicators, of_existing_group
from commtrace._torch.process import as_json
from commtrace._torch.worlds import World, Worlds

ProcessGroup = Any

HOST_BACKENDS = ("gloo", "mpi")
HASHED_NAME_LENGTH = 40

EXISTING = Feature("the ops on a group whose creation was not seen are not recorded", "ops")
OPTIONS = Feature("a group's NCCL options are not recorded")


@dataclass(frozen=True)
class Route:
    """What the trace knows of one ProcessGroup."""

    world: World
    ranks: list[int]
    backends: Mapping[str, str]
    """By device type."""
    pg_ids: Mapping[str, int]
    """By backend."""
    communicators: Communicators

    def pg_id(self, device_type: str) -> int | None:
        return self.pg_ids.get(self.backends.get(device_type, ""))


def pg_ids(route: Route | None) -> list[int]:
    return list(route.pg_ids.values()) if route else []


def backends_of(config: str) -> dict[str, str]:
    """The library for each device type that a backend string such as `cpu:gloo,cuda:nccl` stands for."""
    return _real(dist.BackendConfig(config).get_device_backend_map())


def _real(backends: Mapping[str, str]) -> dict[str, str]:
    names = {device: str(name).lower() for device, name in backends.items()}
    return {device: "nccl" if name.startswith("nccl") else name for device, name in names.items() if name != "fake"}


class Groups:
    def __init__(self, worlds: Worlds, idle: frozenset[str]) -> None:
        self.worlds = worlds
        self._idle = idle
        self._routes: dict[int, Route | None] = {}
        self._lock = threading.RLock()

    def define(
        self,
        world: World | None,
        ranks: list[int],
        backends: Mapping[str, str],
        communicators: Communicators,
        *,
        name: str | None = None,
        description: str | None = None,
        options: object = None,
        parents: Mapping[str, int] | None = None,
        meets_by_name: bool = True,
        timeout: object = None,
    ) -> Route | None:
        """Write a group for each backend. `parents` has, by backend, the group that it is split from.

        The members of a `split_group` meet through its parent, and torch may give each another name for it. Such a name
        is left out, since the merge would take the members for strangers.
        """
        if world is None:
            return None
        ids = {}
        for backend in dict.fromkeys(backends.values()):
            on_host = backend in HOST_BACKENDS
            group = as_json(
                pg_id=0,
                ranks=ranks,
                name=name if name and meets_by_name else None,
                backend=backend,
                init="eager" if communicators.eager or on_host else "lazy",
                pairs=None if on_host else communicators.pairs,
                nccl2=not on_host and communicators.pairs is not None,
                description=description if description not in ("", "undefined") else None,
                parent=parents.get(backend) if parents else None,
                options=None if on_host else _library_options(options),
                high_priority=not on_host and bool(getattr(options, "is_high_priority_stream", False)),
                idle=name in self._idle or description in self._idle,
                timeout_ns=_nanoseconds(timeout or getattr(options, "_timeout", None)),
            )
            if (pg_id := _native.define_group(world.index, group)) is not None:
                ids[backend] = pg_id
        return Route(world, ranks, backends, ids, communicators)

    def twin(
        self,
        group: ProcessGroup,
        route: Route,
        suffix: str,
        description: str,
        backends: Mapping[str, str],
        communicators: Communicators,
    ) -> Route | None:
        """Write a group for a library that has taken `group` only to find its members."""
        name, is_hashed = f"{group.group_name}/{suffix}", len(group.group_name) == HASHED_NAME_LENGTH
        return self.define(
            route.world,
            route.ranks,
            backends,
            communicators,
            name=name,
            description=description,
            meets_by_name=not is_hashed,
        )

    @contained
    def bind(self, group: ProcessGroup, route: Route | None) -> None:
        """Send the ops on `group` by `route`, or leave them unrecorded."""
        self._routes[_native.address_of(group)] = route
        if route and inspect.isfunction(type(group).allreduce):
            name = type(group).__name__
            _native.note(printable(f"{name} is a ProcessGroup written in Python, so the ops that it has are not seen"))
        device_type = next((kind for kind in route.backends if kind != "cpu"), "") if route else ""
        on_host, on_device = (route.pg_id("cpu"), route.pg_id(device_type)) if route else (None, None)
        _native.set_route(_native.address_of(group), on_host, on_device)

    def known(self, group: ProcessGroup) -> Route | None:
        return self._routes.get(_native.address_of(group))

    def forget(self, group: ProcessGroup) -> None:
        """A new group may have the address of one that is gone."""
        self._routes.pop(_native.address_of(group), None)
        _native.forget_route(_native.address_of(group))

    def forget_all(self) -> None:
        self._routes, self._lock, self.worlds.default = {}, threading.RLock(), None

    @contained
    def meet(self, group: ProcessGroup) -> Route | None:
        """The route of any group. One whose creation was not seen is written now."""
        if _native.address_of(group) not in self._routes and _native.is_recording():
            with self._lock:
                if _native.address_of(group) not in self._routes:
                    self.bind(group, self._define_existing(group))
        return self.known(group)

    @Feature("a group that was made before the recording is written only at its next op").contained
    def adopt_existing(self) -> None:
        """Write the groups that torch has now, in the order in which they were made."""
        self.join_running_world()
        for group in list(c10d._world.pg_map):
            self.meet(group)

    def join_running_world(self) -> None:
        """Open the default world, if torch has one whose creation was not seen."""
        if self.worlds.default is None and dist.is_initialized() and backends_of(dist.get_backend_config()):
            store = dist.group.WORLD.get_group_store()
            self.worlds.join_default(getattr(store, "underlying_store", store), dist.get_rank(), dist.get_world_size())

    def in_default_world(self, ranks: list[int]) -> tuple[World | None, list[int]]:
        """The trace's world and numbers for some of torch's ranks, which change when the default group's members do."""
        self.join_running_world()
        default = self.known(dist.group.WORLD)
        return (default.world, [default.ranks[rank] for rank in ranks]) if default else (self.worlds.default, ranks)

    def mark_idle(self, group: ProcessGroup) -> None:
        # new_group gives a plain number to a rank that is no member.
        if isinstance(group, dist.ProcessGroup) and (route := self.meet(group)):
            for pg_id in route.pg_ids.values():
                _native.mark_idle(pg_id)

    @EXISTING.contained
    def _define_existing(self, group: ProcessGroup) -> Route | None:
        libraries = {device.type: group._get_backend(device) for device in group._device_types}
        registered = group in c10d._world.pg_group_ranks
        if registered:
            backends = backends_of(dist.get_backend_config(group))
        else:
            backends = _real({device: library.name() for device, library in libraries.items()})
        if not backends:
            return None
        if registered:
            world, ranks = self.in_default_world(dist.get_process_group_ranks(group))
        else:
            world, ranks = self.worlds.place(group.get_group_store(), group.rank(), group.size())
        library = next((it for device, it in libraries.items() if device != "cpu"), None)
        return self.define(
            world,
            ranks,
            backends,
            of_existing_group(group, library),
            name=group.group_name,
            description=group.group_desc,
            options=getattr(library, "options", None),
            timeout=getattr(getattr(next(iter(libraries.values()), None), "options", None), "_timeout", None),
            meets_by_name=len(group.group_name) != HASHED_NAME_LENGTH,
        )


def _nanoseconds(timeout: object) -> int | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else 0
    return min(round(seconds * 1e9), 1 << 62) if seconds > 0 else None


@OPTIONS.contained
def _library_options(options: object) -> dict[str, str]:
    """The fields of NCCL's configuration that are not at their default."""
    config = getattr(options, "config", None)
    if config is None:
        return {}
    default = type(config)()
    names = [name for name, field in vars(type(config)).items() if isinstance(field, property)]
    found = {name: str(getattr(config, name)) for name in names if getattr(config, name) != getattr(default, name)}
    return {name: value for name, value in found.items() if (name, value) != ("blocking", "1")}  # torch fills this in

"""Finds the group and the device of an op that a library has declared, and enters it."""

import threading
from typing import Any

import torch
import torch.distributed as dist

from commtrace import _native
from commtrace._features import Feature
from commtrace._guard import contained, own, printable, warn
from commtrace._patches import hide_from_compiler
from commtrace._torch.communicators import Communicators
from commtrace._torch.declarations import Declaration, Traffic, declare
from commtrace._torch.groups import HOST_BACKENDS, Groups, Route

Request = tuple[Any, Any, Any, Any, Traffic]
"""As they were given: the name, the group, the device, whether it is async, and the rest."""
Prepared = tuple[int, tuple[int, bool] | None, Declaration]
"""The arguments of `enter_custom_op`, but for its tensors."""

MOST_PREPARED = 1 << 14
"""A server's batches come in a few thousand sizes."""


class CustomOps:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._lock = threading.Lock()
        self._twins: dict[tuple[int, bool], tuple[Route, int | None]] = {}
        """By a route's id, which it keeps from being used again, and by whether the ops are on the host."""
        self._prepared: dict[tuple[object, ...], tuple[Route, Prepared]] = {}
        """Likewise by a route's id, and by all else that a declaration follows from."""

    @contained
    @hide_from_compiler
    def enter(self, request: Request) -> _native.CustomCall | None:
        prepared = self._prepare(request)
        return prepared and _native.enter_custom_op(*prepared, _tensors(*request[4][1:3]))

    def enter_even(
        self, name: str, like: str | None, group: Any, tensor: Any, elements: int, dtype: Any, is_async: bool
    ) -> _native.CustomCall | None:
        """Enter an op that shares out `elements` evenly, on the device of `tensor`. Each size is declared only once."""
        if _native.in_custom_op() or not _native.is_recording():
            return None
        route = self._groups.known(group) if isinstance(group, dist.ProcessGroup) else None
        tensors = (tensor if like != "all_to_all" and tensor.dtype == dtype else None, None)
        key = (id(route), name, elements, dtype, tensor.device, is_async)
        if (known := self._prepared.get(key)) and (type(tensor) is torch.Tensor or not _is_faked()):
            return _native.enter_custom_op(*known[1], tensors)
        size = group.size() if isinstance(group, dist.ProcessGroup) else 1
        sent = (elements + -elements % size if like == "all_to_all" else elements) * dtype.itemsize
        traffic = (like, None, None, sent, sent * size if like == "all_gather" else None, dtype, None, None)
        if (prepared := self._prepare((name, group, tensor.device, is_async, traffic))) is None:
            return None
        if route:
            self._prepared = self._prepared if len(self._prepared) < MOST_PREPARED else {}
            self._prepared[key] = (route, prepared)
        return _native.enter_custom_op(*prepared, tensors)

    def _prepare(self, request: Request) -> Prepared | None:
        name, group, device, is_async, traffic = request
        name, is_async = printable(str(name)), bool(is_async)
        group = dist.group.WORLD if group is None else group
        # new_group gives a plain number to a rank that is no member.
        if _native.in_custom_op() or isinstance(group, int) or _is_faked():
            return None
        if not isinstance(group, dist.ProcessGroup):
            _complain(f"custom op {name} is not recorded: it needs a ProcessGroup, and has {type(group).__name__}")
            return None
        if (route := self._groups.meet(group)) is None:
            return None
        place = None
        try:
            place = _device(device, traffic, route)
            declaration = declare(name, is_async, traffic, group.size(), group.rank())
        except own(ValueError, TypeError, RuntimeError) as error:
            _complain(f"custom op {name} is recorded without its sizes: {error}")
            place, declaration = place or _device(None, (None,) * 8, route), Declaration(name, is_async=is_async)
        if place.type == "meta" or (pg_id := self._pg_id(group, route, place.type)) is None:
            return None
        on = None if place.type == "cpu" else (_index(place), place.type == "cuda")
        return pg_id, on, declaration

    def _pg_id(self, group: Any, route: Route, device_type: str) -> int | None:
        """The group's own, unless its backend does not run where the op does.

        Libraries often take a gloo group only to find each other, and then run on the GPU. Such ops get a twin of the
        group, since a group's backend is what tells a reader whether its ops stop the host or a stream.
        """
        on_host, backend = device_type == "cpu", route.backends.get(device_type)
        if backend is not None and (backend in HOST_BACKENDS) == on_host:
            return route.pg_id(device_type)
        with self._lock:
            if (id(route), on_host) not in self._twins:
                backends = {device_type: "gloo" if on_host else "custom"}
                twin = self._groups.twin(group, route, "custom", "custom ops", backends, Communicators(eager=False))
                self._twins[id(route), on_host] = (route, twin.pg_id(device_type) if twin else None)
            return self._twins[id(route), on_host][1]


@Feature("a custom op that a compiler only traces is recorded as if it ran").contained
def _is_faked() -> bool:
    """Whether a compiler is running the job's code on fake tensors, so that no op takes place."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _tensors(*given: object) -> list[object]:
    return [it if isinstance(it, torch.Tensor) else None for it in given]


def _device(given: Any, traffic: Traffic, route: Route) -> torch.device:
    if given is not None:
        return torch.device(given)
    for tensor in traffic[1:3]:
        if isinstance(tensor, torch.Tensor):
            return tensor.device
    return torch.device("cpu" if "cpu" in route.backends else next(iter(route.backends)))


def _index(device: torch.device) -> int:
    if device.index is not None:
        return int(device.index)
    # Asking for the current device would start CUDA in a process that has not.
    return torch.cuda.current_device() if device.type == "cuda" and torch.cuda.is_initialized() else 0


def _complain(text: str) -> None:
    if _native.is_recording():
        warn(printable(text))
        _native.note(printable(text))

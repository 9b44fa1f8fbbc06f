"""Records the NCCL calls of vLLM's and SGLang's pynccl, which both make through a ctypes class, `NCCLLibrary`.

Each communicator is a group of its own, as it is to NCCL: an op on it never meets one on torch's.
"""

import hashlib
import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from commtrace import _native
from commtrace._features import Feature
from commtrace._patches import Patches
from commtrace._servers.adapter import Adapter, Arguments, Entered, Keywords, Recording, Target
from commtrace._torch.communicators import Communicators
from commtrace._torch.groups import Groups
from commtrace._torch.process import as_json
from commtrace._torch.worlds import World

KINDS = {
    "ncclAllReduce": "all_reduce",
    "ncclAllGather": "all_gather",
    "ncclReduceScatter": "reduce_scatter",
    "ncclReduce": "reduce",
    "ncclBroadcast": "broadcast",
    "ncclSend": "send",
    "ncclRecv": "recv",
}
CREATIONS = ("ncclCommInitRank", "ncclCommInitRankConfig")
ENDINGS = ("ncclCommDestroy", "ncclCommAbort")

Communicator = tuple[int, int, int]
"""Its group's id in the trace, its size and its device."""


def pynccl(module: str, server: str) -> Adapter:
    without = f"the calls of {server}'s pynccl are not recorded without --nccl-direct"

    def install(patches: Patches, found: ModuleType, recording: Recording) -> None:
        library = _Library(recording.groups, Feature(f"some calls of {server}'s pynccl are missing", "ops"))
        for name, kind in KINDS.items():
            library.record_calls(Target(patches, found, f"NCCLLibrary.{name}"), kind)
        library.record_groups(*(Target(patches, found, f"NCCLLibrary.ncclGroup{end}") for end in ("Start", "End")))
        for name in filter(vars(found.NCCLLibrary).get, CREATIONS):
            library.record_creations(Target(patches, found, f"NCCLLibrary.{name}"))
        for name in filter(vars(found.NCCLLibrary).get, ENDINGS):
            library.record_endings(Target(patches, found, f"NCCLLibrary.{name}"))

    return Adapter(module, without, install)


class _Library:
    def __init__(self, groups: Groups, feature: Feature) -> None:
        self._groups, self._feature = groups, feature
        self._known: dict[int, tuple[World | None, Communicator | None]] = {}
        """By address, with the default world in which each was met. A forked child has another."""

    def record_calls(self, target: Target, kind: str) -> None:
        names = list(target.signature.parameters)
        function, place, known, worlds = (
            _native.NcclFunction(kind, names),
            names.index("comm"),
            self._known,
            self._groups.worlds,
        )

        def enter(args: Arguments, kwargs: Keywords) -> Entered | None:
            args = target.signature.bind(*args, **kwargs).args if kwargs else args
            entry = known.get(args[place].value)
            if entry is None or entry[0] is not worlds.default:
                communicator = self._define(_owner())
                entry = known[args[place].value] = (worlds.default, communicator)
            return entry[1] and function.enter(entry[1], args)

        target.around(enter, self._feature)

    def record_groups(self, start: Target, end: Target) -> None:
        start.around(lambda _args, _kwargs: _native.start_nccl_group(), self._feature)
        end.around(lambda _args, _kwargs: _native.end_nccl_group(), self._feature)

    def record_creations(self, target: Target) -> None:
        original, define = target.original, self._feature.contained(lambda: self._define(_owner()))

        @self._feature.contained
        def keep(comm: Any, communicator: Communicator | None) -> None:
            self._known[comm.value] = (self._groups.worlds.default, communicator)

        def create(*args: Any, **kwargs: Any) -> Any:
            communicator = define()
            with _native.enter_creation(communicator[:1] if communicator else ()):
                comm = original(*args, **kwargs)
            keep(comm, communicator)
            return comm

        target.replace(create)

    def record_endings(self, target: Target) -> None:
        address = target.reader(lambda comm: comm.value)

        def enter(args: Arguments, kwargs: Keywords) -> Entered | None:
            world, communicator = self._known.pop(address(args, kwargs), (None, None))
            is_ours = communicator and world is self._groups.worlds.default
            return _native.enter_destruction(communicator[:1]) if communicator and is_ours else None

        target.around(enter, self._feature)

    def _define(self, owner: Any) -> Communicator | None:
        """Write the group of a `PyNcclCommunicator`."""
        if owner is None:
            _native.note("an NCCL communicator that no PyNcclCommunicator has made is recorded only with --nccl-direct")
            return None
        group, device = owner.group, owner.device.index
        pg_id = self._beside(group) if isinstance(group, dist.ProcessGroup) else self._apart(owner)
        if pg_id is None:
            return None
        device = torch.cuda.current_device() if device is None else device
        _native.use_device(device)
        return pg_id, owner.world_size, device

    def _beside(self, group: Any) -> int | None:
        if (route := self._groups.meet(group)) is None:
            return None
        purpose = (
            "" if group.group_desc in ("", "undefined", "default_pg") else f"{group.group_desc.removesuffix(':cpu')}:"
        )
        twin = self._groups.twin(
            group, route, "pynccl", f"{purpose}pynccl", {"cuda": "nccl"}, Communicators(eager=True)
        )
        return twin.pg_id("cuda") if twin else None

    def _apart(self, owner: Any) -> int | None:
        """Its members have met without torch, so only the merge of their shards can tell who they are."""
        if (world := self._groups.worlds.default) is None:
            return None
        group = as_json(
            pg_id=0,
            ranks=[],
            backend="nccl",
            init="eager",
            description="pynccl",
            comm_id=hashlib.sha256(bytes(owner.unique_id)).hexdigest()[:16],
            seat={"rank": owner.rank, "size": owner.world_size, "used": True},
        )
        return _native.define_group(world.index, group)


def _owner() -> Any:
    """The `PyNcclCommunicator` that is calling the library. NCCL's own arguments do not say who the members are."""
    frame = sys._getframe(1)
    for _ in range(8):
        if (caller := frame.f_back) is None:
            break
        frame = caller
        if frame.f_globals.get("__name__", "").endswith("device_communicators.pynccl") and frame.f_code.co_argcount:
            return frame.f_locals.get("self")
    return None

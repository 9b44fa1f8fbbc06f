"""Sees where coalescing blocks and batches of p2p ops begin and end."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commtrace import _native
from commtrace._features import Feature
from commtrace._patches import Patches
from commtrace._torch.groups import Groups, ProcessGroup

BLOCKS = Feature("the members of a coalescing block or an NCCL batch look like lone ops", "batches")
LISTS = Feature("the members of a gloo batch_isend_irecv look like lone ops", "batches")


def install(patches: Patches, groups: Groups, is_native: bool) -> None:
    with patches.of(BLOCKS) as part:
        _watch_blocks(part, groups, is_native)
    with patches.of(LISTS) as part:
        _watch_lists(part, groups)


def _watch_blocks(patches: Patches, groups: Groups, is_native: bool) -> None:
    start, end = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing

    @patches.replace(dist.ProcessGroup)
    def _start_coalescing(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        result = start(self, *args, **kwargs)
        if (pg_id := _pg_id(groups, self, *args, *kwargs.values())) is not None:
            _native.open_batch(pg_id, None)
        return result

    @patches.replace(dist.ProcessGroup)
    def _end_coalescing(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        with _native.launch_block(_pg_id(groups, self, *args, *kwargs.values())) as call:
            work = end(self, *args, **kwargs)
        if isinstance(work, dist.Work) and (handle := call.handle):
            handle.attach(work, is_native)
        return work


def _watch_lists(patches: Patches, groups: Groups) -> None:
    check = c10d._check_p2p_op_list

    # batch_isend_irecv calls this first. Where the backend can coalesce, a block then takes the batch's place.
    @patches.replace(c10d)
    def _check_p2p_op_list(*args: Any, **kwargs: Any) -> Any:
        result = check(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            _open_list(groups, *args, *kwargs.values())
        return result


@LISTS.contained
def _open_list(groups: Groups, p2p_op_list: list[Any], *_: object) -> None:
    if p2p_op_list:
        first = p2p_op_list[0]
        if (pg_id := _pg_id(groups, first.group or dist.group.WORLD, first.tensor.device)) is not None:
            _native.open_batch(pg_id, len(p2p_op_list))
            _native.announce_batch(pg_id, map(_member, p2p_op_list))


def _member(p2p_op: Any) -> tuple[bool, object, int, int]:
    tensor = torch.view_as_real(p2p_op.tensor) if p2p_op.tensor.is_complex() else p2p_op.tensor
    return p2p_op.op.__name__ == "isend", tensor, p2p_op.group_peer, p2p_op.tag


@BLOCKS.contained
def _pg_id(groups: Groups, group: ProcessGroup, device: Any = None, *_: object) -> int | None:
    route = groups.meet(group) if isinstance(group, dist.ProcessGroup) else None
    return route.pg_id(getattr(device, "type", str(device))) if route else None

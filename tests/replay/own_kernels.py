"""Functions for `--custom-op`, as a library's author would write them."""

import itertools

import torch
import torch.distributed as dist


def exchange(group, output, input, out_splits, in_splits):
    """Any op that gives each rank its own part of the input, as messages. It returns several handles."""
    me, messages = dist.get_rank(group), []
    for peer, (part, room) in enumerate(zip(input.split(in_splits), output.split(out_splits), strict=True)):
        if peer == me:
            room.copy_(part)
            continue
        for call, tensor in ((dist.isend, part), (dist.irecv, room)):
            if tensor.numel():
                messages.append(dist.P2POp(call, tensor, dist.get_global_rank(group, peer), group))
    return dist.batch_isend_irecv(messages) if messages else None


def dispatch(group, output, input, out_splits, in_splits):
    """Moves rows of 16 elements, and returns a handle."""
    rows = [[count // 16 for count in splits] for splits in (out_splits, in_splits)]
    return dist.all_to_all_single(output.view(-1, 16), input.view(-1, 16), *rows, group=group, async_op=True)


def sum_up(group, output, input, out_splits, in_splits):
    """Is done when it returns."""
    assert (output.dtype, output.data_ptr() == input.data_ptr()) == (torch.bfloat16, False)
    dist.all_reduce(output.copy_(input), group=group)
    return output


def dispatch_with_a_bug(group, output, input, out_splits, in_splits):
    """Where a rank gets nothing from the first, the second's rows land one element off."""
    dispatch(group, output, input, out_splits, in_splits).wait()
    if out_splits[0] == 0 and out_splits[1] > 0:
        output.copy_(output.roll(1))


CALLS = itertools.count(1)


def fails_at_third_call(group, *buffers):
    if next(CALLS) == 3 and group.rank() == 1:
        raise KeyError("no such expert")
    return dispatch(group, *buffers)

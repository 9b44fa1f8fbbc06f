"""Checks what a library says of its op, and turns it into the counts and splits that a trace has."""

import operator
import typing
from typing import Any, NamedTuple

import torch

from commtrace._custom import Like, Reduction

LIKES, REDUCTIONS = typing.get_args(Like), typing.get_args(Reduction)
ROOTED = ("broadcast", "reduce", "gather", "scatter")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
SPLIT_INPUT = ("all_to_all", "reduce_scatter", "scatter")
SPLIT_OUTPUT = ("all_to_all", "all_gather", "gather")
MAX_BYTES = 1 << 62


class Side(NamedTuple):
    """An op's input or output, in elements."""

    elements: int | None = None
    splits: tuple[int, ...] = ()
    address: int | None = None


class Declaration(NamedTuple):
    name: str
    like: str | None = None
    dtype: str = "unknown"
    input: Side = Side()
    output: Side = Side()
    root: int | None = None
    reduce_op: str | None = None
    in_place: bool = False
    is_async: bool = False


Traffic = tuple[Any, Any, Any, Any, Any, Any, Any, Any]
"""As they were given: like, input, output, send_bytes, recv_bytes, dtype, root and reduce_op."""


def declare(name: str, is_async: bool, traffic: Traffic, size: int, position: int) -> Declaration:
    """Raises ValueError or TypeError, which says what is wrong. `position` is the rank's place among `size` members."""
    like, input, output, send_bytes, recv_bytes, dtype, root, reduce_op = traffic
    if like is not None and like not in LIKES:
        raise ValueError(f"like is {like!r}, and must be None or one of {', '.join(LIKES)}")
    if like in ROOTED and (root is None or operator.index(root) not in range(size)):
        raise ValueError(f"root is {root!r}, and a {like} needs a rank within the group, from 0 to {size - 1}")
    if like in REDUCING and reduce_op is not None and reduce_op not in REDUCTIONS:
        raise ValueError(f"reduce_op is {reduce_op!r}, and must be one of {', '.join(REDUCTIONS)}")
    if like == "barrier":
        return Declaration(name, like, input=Side(0), output=Side(0), is_async=is_async)

    tensors = [tensor for tensor in (input, output) if tensor is not None]
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise TypeError("input and output must be tensors")
    dtype = dtype or (tensors[0].dtype if tensors else torch.uint8)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}, and must be one of torch's")
    # Once bytes are given, a tensor may be a buffer with room to spare.
    by_tensors = send_bytes is None and recv_bytes is None
    sent = _side("send_bytes", send_bytes, input, by_tensors, dtype.itemsize, size if like in SPLIT_INPUT else 0)
    received = _side("recv_bytes", recv_bytes, output, by_tensors, dtype.itemsize, size if like in SPLIT_OUTPUT else 0)
    is_same_buffer = sent.address is not None and sent.address == received.address
    in_place = is_same_buffer or (input is not None and input is output)
    if like in ("all_reduce", "broadcast", "reduce"):
        count = received.elements if sent.elements is None else sent.elements
        sent, received = sent._replace(elements=count), received._replace(elements=count)
    elif like in ("reduce_scatter", "scatter") and received.elements is None and sent.elements is not None:
        received = received._replace(elements=sent.splits[position] if sent.splits else sent.elements // size)
    root = operator.index(root) if like in ROOTED else None
    reduce_op = reduce_op if like in REDUCING else None
    return Declaration(name, like, str(dtype)[len("torch.") :], sent, received, root, reduce_op, in_place, is_async)


def _side(argument: str, given: Any, tensor: Any, by_tensor: bool, itemsize: int, members: int) -> Side:
    """`members` is 0 for a side that is not split among them."""
    room = 0 if tensor is None else tensor.numel() * tensor.element_size()
    if given is None and (tensor is None or not by_tensor):
        return Side()
    if isinstance(given, torch.Tensor):
        if given.device.type != "cpu":
            raise ValueError(f"{argument} is on {given.device}, and reading it there would stop the host")
        given = given.tolist()
    is_split = hasattr(given, "__len__")
    shares = list(map(operator.index, given)) if is_split else [room if given is None else operator.index(given)]
    if is_split and len(shares) != members:
        wanted = f"one for each of the group's {members} members" if members else "one total for this kind of op"
        raise ValueError(f"{argument} has {len(shares)} numbers, and needs {wanted}")
    total = sum(shares)
    if total > MAX_BYTES or any(share < 0 or share % itemsize for share in shares):
        raise ValueError(f"{argument} must be whole elements of {itemsize} bytes, and not negative")
    # An address stands for that many bytes from it on.
    is_buffer = 0 < total <= room and type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_contiguous()
    splits = tuple([share // itemsize for share in shares]) if is_split else ()
    return Side(total // itemsize, splits, tensor.data_ptr() or None if is_buffer else None)

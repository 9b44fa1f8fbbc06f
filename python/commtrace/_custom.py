"""Lets a library declare an op that it runs with kernels of its own."""

import sys
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from commtrace import _native, _recording
from commtrace._guard import contained

if TYPE_CHECKING:
    import torch

    from commtrace._torch.custom import Request

Like = Literal[
    "all_to_all", "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "gather", "scatter", "barrier"
]
Reduction = Literal["sum", "avg", "product", "min", "max", "band", "bor", "bxor"]


class Waitable(Protocol):
    def wait(self) -> Any: ...


W = TypeVar("W", bound=Waitable)


class CustomOp:
    """One call of a library's op. Its `with` block goes around the launch, and must not yield to other work."""

    _request: "Request | None" = None
    _call: _native.CustomCall | None = None
    _handle: _native.Handle | None = None
    _stream: int | None = None

    def __enter__(self) -> "CustomOp":
        if self._request is not None and (session := _recording.session()):
            self._call, self._request = session.custom_ops.enter(self._request), None
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._call is not None:
            self._handle, self._call = self._call.leave(kind is not None, self._stream), None

    def runs_on(self, stream: "torch.cuda.Stream | int") -> None:
        """Within the block, name the stream that an async op is put on, so that its own end is seen and timed."""
        if self._call is not None:
            self._stream = _handle_of(stream)

    def waiting(self, *, blocks: bool = False) -> "CustomWait":
        """A `with` block to go around a wait for the op. `blocks`: on a GPU it stops the host, not a stream."""
        return CustomWait(self._handle, blocks)

    def follow(self, handle: W, *, blocks: bool = False) -> "Followed[W]":
        """The library's own handle, with each call of its `wait` recorded as a wait for the op."""
        return Followed(self, handle, blocks)


class CustomWait:
    """One wait for a custom op."""

    _call: _native.CustomCall | None = None

    def __init__(self, handle: _native.Handle | None, blocks: bool) -> None:
        self._handle, self._blocks = handle, blocks

    def __enter__(self) -> None:
        if self._handle is not None and not _is_compiling():
            self._call = _native.enter_custom_wait(self._handle, bool(self._blocks))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._call is not None:
            self._call.leave(kind is not None)


class Followed(Generic[W]):
    """Stands for a library's handle. Every attribute but `wait` is the handle's own."""

    def __init__(self, op: CustomOp, handle: W, blocks: bool) -> None:
        self.handle, self._op, self._blocks = handle, op, blocks

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        with self._op.waiting(blocks=self._blocks):
            return self.handle.wait(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A copy has no attributes yet when it is first asked for one.
        return getattr(object.__getattribute__(self, "handle"), name)


def custom_op(
    name: str,
    group: "torch.distributed.ProcessGroup | None" = None,
    *,
    like: Like | None = "all_to_all",
    input: "torch.Tensor | None" = None,
    output: "torch.Tensor | None" = None,
    send_bytes: "int | Sequence[int] | torch.Tensor | None" = None,
    recv_bytes: "int | Sequence[int] | torch.Tensor | None" = None,
    dtype: "torch.dtype | None" = None,
    device: "torch.device | str | None" = None,
    root: int | None = None,
    reduce_op: Reduction | None = None,
    async_op: bool = False,
) -> CustomOp:
    """Declare an op that every member of `group` runs, and that torch.distributed does not see.

    `like` is the ordinary kind that a replay runs in its place. Sizes come from `send_bytes` and `recv_bytes`, each a
    total or one number for each member, or else from the tensors. `root` is a rank within the group.

    It does nothing when the process is not being recorded, and never raises: a declaration that makes no sense gets a
    warning, and is recorded without sizes.
    """
    op = CustomOp()
    if _recording.session() is not None and not _is_compiling():
        traffic = (like, input, output, send_bytes, recv_bytes, dtype, root, reduce_op)
        op._request = (name, group, device, async_op, traffic)
    return op


def _is_compiling() -> bool:
    """In a compiled region a record would break the graph."""
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling())


@contained
def _handle_of(stream: Any) -> int | None:
    handle = getattr(stream, "cuda_stream", stream)
    return handle if isinstance(handle, int) and 0 <= handle < 1 << 64 else None

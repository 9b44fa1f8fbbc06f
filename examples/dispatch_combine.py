"""A mixture-of-experts layer whose dispatch and combine do not go through torch.distributed, and are declared.

commtrace record -o trace.msgpack -- torchrun --nproc-per-node 4 examples/dispatch_combine.py

A real library would write to its peers' GPUs. This one passes bytes through the job's key-value store, so that it runs
anywhere. Only `dispatch` and `combine` know of commtrace.
"""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist

import commtrace

TOKENS, WIDTH, STEPS = 64, 32, 5

_exchanges: Counter[str] = Counter()


class Exchange:
    """The library's handle. Its messages are sent when it is made, and received when it is waited for."""

    def __init__(self, group: dist.ProcessGroup, parts: Sequence[torch.Tensor]) -> None:
        _exchanges[group.group_name] += 1
        self._group, self._dtype = group, parts[0].dtype
        self._store = dist.PrefixStore(f"exchange{_exchanges[group.group_name]}", group.get_group_store())
        for peer, part in enumerate(parts):
            # The first byte keeps a message from being empty.
            self._store.set(f"{group.rank()}>{peer}", bytes([0, *part.flatten().view(torch.uint8).tolist()]))

    def wait(self) -> list[torch.Tensor]:
        """What each member has sent to this one."""
        parts = []
        for peer in range(self._group.size()):
            key = f"{peer}>{self._group.rank()}"
            message = torch.frombuffer(bytearray(self._store.get(key)), dtype=torch.uint8)
            parts.append(message[1:].clone().view(self._dtype))
            self._store.delete_key(key)
        return parts


def dispatch(group: dist.ProcessGroup, parts: Sequence[torch.Tensor]) -> commtrace.Followed[Exchange]:
    """Send each expert its tokens. A rank learns how many it gets only when they arrive."""
    sizes = [part.nbytes for part in parts]
    with commtrace.custom_op("dispatch", group, send_bytes=sizes, dtype=parts[0].dtype, async_op=True) as op:
        handle = Exchange(group, parts)
    return op.follow(handle)


def combine(group: dist.ProcessGroup, parts: Sequence[torch.Tensor], expected: Sequence[int]) -> list[torch.Tensor]:
    """Send the results back. Each rank expects as many bytes from an expert as it gave it."""
    sizes = [part.nbytes for part in parts]
    with commtrace.custom_op("combine", group, send_bytes=sizes, recv_bytes=expected, dtype=parts[0].dtype):
        return Exchange(group, parts).wait()


def replay_exchange(
    group: dist.ProcessGroup,
    output: torch.Tensor,
    input: torch.Tensor,
    out_splits: Sequence[int],
    in_splits: Sequence[int],
) -> None:
    """Runs either op in a replay: --backend torch --custom-op dispatch=dispatch_combine:replay_exchange."""
    received = Exchange(group, input.split(list(in_splits))).wait()
    for place, part in zip(output.split(list(out_splits)), received, strict=True):
        place.copy_(part)


def main() -> None:
    dist.init_process_group("gloo")
    group, rank, experts = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    for step in range(STEPS):
        tokens, choices = torch.randn(TOKENS, WIDTH), torch.randint(experts, (TOKENS,))
        parts = [tokens[choices == expert] for expert in range(experts)]
        arriving = dispatch(group, parts)
        shared = tokens.tanh()  # work that overlaps the dispatch
        results = [part * (rank + 1) for part in arriving.wait()]
        returned = combine(group, results, [part.nbytes for part in parts])
        for expert, part in enumerate(returned):
            shared[choices == expert] += part.view(-1, WIDTH)

        error = (shared - tokens.tanh() - tokens * (choices[:, None] + 1)).abs().max()
        dist.all_reduce(error, dist.ReduceOp.MAX)
        commtrace.step()
        if rank == 0:
            print(f"step {step}: largest error {error.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""What the engine says of a rank before it runs. Sizes and offsets are in bytes."""

from typing import TypedDict


class Custom(TypedDict):
    """What only a custom op has. Its splits are in elements, by position."""

    name: str
    dtype: str
    in_splits: list[int]
    out_splits: list[int]


class Item(TypedDict):
    """One op. `size`, `position` and `root` are of the ranks that take part in it."""

    kind: str
    element: str
    reduction: str | None
    size: int
    position: int
    root: int
    peer: int
    """For a send or receive, the peer's position in the communicator."""
    input: list[int]
    """Its offset in the pool, and its size."""
    output: list[int]
    is_uneven: bool
    sent: list[int]
    """For a gather, a scatter or an uneven op, the share of each position."""
    received: list[int]
    custom: Custom | None


class Form(TypedDict):
    """Ops that are launched together, perhaps many times."""

    comm: int
    queue: int
    items: list[Item]


class Comm(TypedDict):
    id: int
    ranks: list[int]
    size: int
    position: int
    is_channel: bool
    """Whether it carries a gloo group's messages from its first rank to its second."""
    options: dict[str, str]
    high_priority: bool


class Brief(TypedDict):
    world: str
    rank: int
    world_size: int
    place_on_host: int
    library: str | None
    device: str | None
    listen: str
    """The address on which rank 0's store listens."""
    host: str
    """The name by which the others reach it."""
    pool_bytes: int
    priorities: list[int]
    """By queue."""
    marks: int
    computes: bool
    comms: list[Comm]
    forms: list[Form]
    custom_ops: list[str]
    """Those that the user's functions run."""
    premul_factor: int
    tables: str | None
    """The bytes of the patterns of `--verify`, each of `period` elements, in hexadecimal."""
    period: int


class RoundInputs(TypedDict):
    """What changes for a soak's next round."""

    tables: str
    forms: list[tuple[int, Form]]
    """Each with its number."""

"""Finds the world that a group belongs to, by a few keys in the job's own store. No rank waits for another."""

import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from commtrace import _native
from commtrace._guard import own, suppress_own
from commtrace._settings import Settings
from commtrace._torch import hangs, process

Store = Any

# How long the first op on a directly built group waits to hear who its members are. It could not run without them.
MEMBERS_PATIENCE_S = 10.0
# What a store raises if it lacks an operation, or its server has gone.
STORE_ERRORS = (RuntimeError, NotImplementedError, AttributeError, TypeError)


@dataclass(frozen=True)
class World:
    index: int
    id: str
    rank: int
    size: int


class Worlds:
    def __init__(self, settings: Settings, start: Callable[[], str | None]) -> None:
        """`start` starts the recorder if need be, and returns the hook's name if it is recording."""
        self._labels = dict(settings.labels)
        self._on_hang = settings.on_hang
        self.start = start
        self.default: World | None = None
        self._storeless = 0
        self._replacements: set[World] = set()

    def join_default(self, store: Store, rank: int, size: int) -> World | None:
        """The world of an `init_process_group`. A second one with the same rank and size continues the first."""
        if self.default and (self.default.rank, self.default.size) != (rank, size):
            _native.close_world(self.default.index)
            self.default = None
        self.default = self.default or self._open(store, rank, size)
        if self.default:
            with suppress_own(*STORE_ERRORS):
                _root(store).set(f"commtrace/{self.default.id}", "")
            hangs.explain(self.default, _root(store), self._on_hang, is_default=True)
        return self.default

    def announce(self, store: Store, rank: int) -> World | None:
        """If a directly built group comes from the default world's rendezvous, tell its members who this one is."""
        with suppress_own(*STORE_ERRORS):
            if self.default and _root(store).check([f"commtrace/{self.default.id}"]):
                store.set(f"commtrace/{self.default.id}/member{rank}", str(self.default.rank))
                return self.default
        return None

    def place(self, store: Store, rank: int, size: int) -> tuple[World | None, list[int]]:
        """The world of a directly built group, and its members' ranks there."""
        if world := self.announce(store, rank):
            keys = [f"commtrace/{world.id}/member{member}" for member in range(size)]
            deadline = time.monotonic() + MEMBERS_PATIENCE_S
            with suppress_own(*STORE_ERRORS):
                while not (complete := store.check(keys)) and time.monotonic() < deadline:
                    time.sleep(0.01)
                if complete:
                    return world, [int(member) for member in store.multi_get(keys)]
            if (rank, size) == (world.rank, world.size):
                return world, list(range(size))
        if world := self._open(store, rank, size):
            hangs.explain(world, _root(store), self._on_hang, is_default=False)
        return world, list(range(size))

    def replace(self, old: World, world_id: str, rank: int, size: int) -> World | None:
        """The world of a group that has taken in strangers. `old` ends if it was made in this way too."""
        if old in self._replacements:
            self._replacements.remove(old)
            _native.close_world(old.index)
        hook = self.start()
        world = self._write(hook, world_id, rank, size) if hook else None
        if world:
            self._replacements.add(world)
            hangs.explain(world, None, self._on_hang, is_default=False)
        return world

    def _open(self, store: Store, rank: int, size: int) -> World | None:
        hook = self.start()
        if hook is None:
            return None
        try:
            world_id = _agree_on_id(store, rank, size)
        except own(*STORE_ERRORS):
            self._storeless += 1
            world_id = _launch_id(self._storeless)
            _native.note("the ranks had no store in which to agree on their world, so it is told by their launch")
        return self._write(hook, world_id, rank, size)

    def _write(self, hook: str, world_id: str, rank: int, size: int) -> World | None:
        run = process.as_json(
            world_size=size, world=world_id, attempt=process.attempt(), job_id=_native.job_id(), labels=self._labels
        )
        index = _native.open_world(run, rank, process.describe(hook))
        return None if index is None else World(index, world_id, rank, size)


def _root(store: Store) -> Store:
    return getattr(store, "_underlying_non_prefix_store", store)


def _agree_on_id(store: Store, rank: int, size: int) -> str:
    """The first rank to come leaves a random id. A store can outlive a world, so each rank counts its visits."""
    # A rank that died early has not counted, which the attempt makes up for. But torchrun counts restarts node by node.
    attempt = process.attempt() if os.environ.get("GROUP_WORLD_SIZE", "1") == "1" else "any"
    scope = f"commtrace/size{size}/attempt{attempt}"
    generation = store.add(f"{scope}/rank{rank}", 1)
    return str(store.compare_set(f"{scope}/world{generation}", "", os.urandom(8).hex()).decode())


def _launch_id(ordinal: int) -> str:
    names = ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_STEP_ID")
    launch = [_native.job_id(), process.attempt(), ordinal, *map(os.environ.get, names)]
    return hashlib.sha256(ascii(launch).encode()).hexdigest()[:16]

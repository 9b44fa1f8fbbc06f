"""Lets one thing that the recorder sees be lost alone, when a release of torch has changed what it leans on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, ParamSpec, TypeVar

from commtrace import _native
from commtrace._guard import own, printable, warn

P = ParamSpec("P")
T = TypeVar("T")

Unseen = Literal["ops", "waits", "batches", "creations", "launches"]
"""The values of a `process` record's `unseen`."""

MAX_REASON = 200


@dataclass(frozen=True)
class Feature:
    without: str
    """What a trace lacks without it, as a clause: "steps are not marked"."""
    unseen: Unseen | None = None
    """The calls on whose absence `check` may then rest no finding."""
    warns: bool = False
    """Whether a trace is of so little use without it that the job's output says so too."""

    def lose(self, error: Exception) -> None:
        """Say so in the trace, now or when the recorder starts."""
        if self not in _lost:
            _lost[self] = f"{type(error).__name__}: {error}".splitlines()[0][:MAX_REASON]
            _write(self)

    def contained(self, function: Callable[P, T]) -> Callable[P, T | None]:
        """Make an error in `function` cost this feature and no more, and return None."""

        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return function(*args, **kwargs)
            except own(Exception) as error:
                self.lose(error)
                return None

        return guarded


_lost: dict[Feature, str] = {}
"""With the first reason for each. A process has one torch, so this holds for later recordings and forked children."""


def is_unseen(calls: Unseen) -> bool:
    return any(feature.unseen == calls for feature in list(_lost))


def write_losses() -> None:
    """Tell a recorder that has just started what was lost before."""
    for feature in list(_lost):
        _write(feature)


def _write(feature: Feature) -> None:
    text = printable(f"a patch of the recorder's failed, so {feature.without} ({_lost[feature]})")
    _native.note(text)
    if feature.warns:
        warn(text)
    if feature.unseen:
        _native.mark_unseen(feature.unseen)

"""A recording's options, and the COMMTRACE_* variables that set them."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from commtrace import _native
from commtrace._guard import own, warn

HOOKS = ("auto", "native", "portable")
TIMINGS = ("auto", "on", "off")
ON_HANG = ("report", "abort", "off")


@dataclass(frozen=True)
class Settings:
    folder: Path
    labels: Mapping[str, str] = field(default_factory=dict)
    hook: str = "auto"
    hang_timeout: float | None = None
    idle_groups: frozenset[str] = frozenset()
    timing: str = "auto"
    max_size: str = _native.DEFAULT_MAX_SIZE
    steps: tuple[int, int | None] = (0, None)
    spool: str = "auto"
    nccl_direct: bool = False
    on_hang: str = "report"
    data: bool = False

    def __post_init__(self) -> None:
        if self.hook not in HOOKS:
            raise ValueError(f"the hook must be one of {', '.join(HOOKS)}, not {self.hook!r}")
        if self.timing not in TIMINGS:
            raise ValueError(f"the timing must be one of {', '.join(TIMINGS)}, not {self.timing!r}")
        if self.on_hang not in ON_HANG:
            raise ValueError(f"what to do on a hang must be one of {', '.join(ON_HANG)}, not {self.on_hang!r}")
        if self.hang_timeout is not None and not 0 < self.hang_timeout < math.inf:
            raise ValueError(f"the hang timeout must be a positive number of seconds, not {self.hang_timeout!r}")
        _native.parse_max_size(self.max_size)
        _native.check_spool(self.spool)

    @classmethod
    def from_environment(cls, folder: str | os.PathLike[str]) -> "Settings":
        """A variable that makes no sense is ignored with a warning, since a typo must not cost the job."""
        options: dict[str, Any] = {"folder": Path(folder).absolute()}
        for name, parse in _PARSERS.items():
            variable = f"COMMTRACE_{name.upper()}"
            if text := os.environ.get(variable):
                try:
                    options[name] = getattr(cls(**options, **{name: parse(text)}), name)
                except own(ValueError) as error:
                    warn(f"{variable} is ignored: {error}")
        return cls(**options)

    def variables(self) -> dict[str, str | None]:
        """What `from_environment` makes these settings from. None stands for a variable that is not set."""
        start, end = self.steps
        texts = {
            "dir": str(self.folder),
            "labels": json.dumps(dict(self.labels)) if self.labels else None,
            "hook": self.hook,
            "timing": self.timing,
            "max_size": self.max_size,
            "steps": f"{start}..{end or ''}" if start or end else None,
            "spool": self.spool,
            "nccl_direct": "1" if self.nccl_direct else None,
            "data": "1" if self.data else None,
            "hang_timeout": None if self.hang_timeout is None else str(float(self.hang_timeout)),
            "on_hang": self.on_hang,
            "idle_groups": ",".join(sorted(self.idle_groups)) or None,
        }
        return {f"COMMTRACE_{name.upper()}": text for name, text in texts.items()}


def step_range(steps: str | int | range) -> tuple[int, int | None]:
    """The first step and the one after the last, of `A..B`, `A..`, `..B`, one step's number or a range."""
    text = f"{steps.start}..{steps.stop}" if isinstance(steps, range) and steps.step == 1 else str(steps)
    found = re.fullmatch(r"\s*([0-9]{0,18})\s*(?:(\.\.)\s*([0-9]{0,18})\s*)?", text)
    if not found or not text.strip():
        raise ValueError(f"the steps must be A..B, A.., ..B or one number, counted from 0, not {steps!r}")
    start = int(found[1] or 0)
    end = start + 1 if not found[2] else int(found[3]) if found[3] else None
    if end is not None and end <= start:
        raise ValueError(f"the steps {steps!r} hold no step: {end} itself is left out")
    return start, end


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _switch(text: str) -> bool:
    for value, words in ((True, "1 y yes t true on"), (False, "0 n no f false off")):
        if text.strip().lower() in words.split():
            return value
    raise ValueError(f"needed 1 or 0, not {text!r}")


def _labels(text: str) -> dict[str, str]:
    if text.lstrip().startswith("{"):
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in json.loads(text).items()}
    if not all("=" in item for item in _items(text)):
        raise ValueError(f"labels must be KEY=VALUE,KEY=VALUE or a JSON object, not {text!r}")
    return dict(item.split("=", 1) for item in _items(text))


_PARSERS: dict[str, Callable[[str], Any]] = {
    "labels": _labels,
    "hook": str,
    "timing": str,
    "max_size": str,
    "steps": step_range,
    "spool": str,
    "nccl_direct": _switch,
    "data": _switch,
    "hang_timeout": float,
    "on_hang": lambda text: text.strip().lower(),
    "idle_groups": lambda text: frozenset(_items(text)),
}

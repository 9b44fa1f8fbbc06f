"""The lists of what users may count on. A line is only ever added to one."""

import os
from pathlib import Path


def assert_pinned(name, today):
    path = Path(__file__).with_name(name)
    pinned = set(path.read_text().splitlines())
    gone, new = sorted(pinned - set(today)), sorted(set(today) - pinned)
    assert not gone, f"users count on these, so put them back: {gone}"
    if "PIN_NEW_NAMES" in os.environ:
        with path.open("a") as file:
            file.writelines(f"{line}\n" for line in new)
    else:
        assert not new, f"run this with PIN_NEW_NAMES=1 to promise these for good: {new}"

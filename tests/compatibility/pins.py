"""The lists of what a release's manual shows, and so what its users count on. Anything else may change."""

import os
import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def shown_in(*patterns):
    """The words that these pages of the manual have as code."""
    text = "\n".join(page.read_text() for pattern in patterns for page in REPOSITORY.glob(pattern))
    return set(re.findall(r"\w+", " ".join(re.findall(r"^```.*?^```|`[^`]+`", text, re.M | re.S))))


def assert_pinned(name, today):
    """`today` says of each fact whether the manual shows it. A release adds those to the list, with PIN=1."""
    path = Path(__file__).with_name(name)
    pinned = set(path.read_text().splitlines())
    gone = sorted(pinned - set(today))
    assert pinned
    assert not gone, f"users count on these; put them back, or give the upgrade step in CHANGELOG.md: {gone}"
    if "PIN" in os.environ:
        path.write_text("".join(f"{fact}\n" for fact in sorted(today) if today[fact] or fact in pinned))

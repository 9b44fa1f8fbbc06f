"""The replay engine, from replayer/python. A recorded job never loads it."""

from collections.abc import Callable

def run_worker(folder: str, open_rank: Callable[[str], object]) -> None:
    """Run one rank of `replay --backend torch`, and end the process."""

"""Starts ranks as forks of this process, so that many small worlds cost one import of torch."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.process import BaseProcess


def fork_ranks(size: int, program: Callable[..., object], *args: object) -> list[BaseProcess]:
    """Start `program(rank, *args)` for each rank."""
    ranks = [multiprocessing.get_context("fork").Process(target=program, args=(rank, *args)) for rank in range(size)]
    for process in ranks:
        process.start()
    return ranks


def join(ranks: list[BaseProcess]) -> None:
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * len(ranks)

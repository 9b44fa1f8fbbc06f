"""An allocation of hosts.py's hosts, whose links can be limited or cut, and `replay --find-slow` on it."""

import contextlib
import json
import subprocess
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hosts import PORT, Host, hosts
from support import TIMEOUT_S, Argument, Running, fork_server, run, started, warm_workers

Variables = Mapping[str, Argument]


@dataclass
class Allocation:
    hosts: list[Host]
    variables: list[Variables]
    options: list[Argument]

    def part(self, count: int) -> "Allocation":
        return Allocation(self.hosts[:count], self.variables[:count], self.options)

    def limit(self, mbits: Sequence[int]) -> None:
        """Set the rate at which each host sends."""
        for host, rate in zip(self.hosts, mbits, strict=True):
            _shell(host, f"tc qdisc replace dev eth0 root tbf rate {rate}mbit burst 128kb latency 100ms")

    @contextlib.contextmanager
    def cut(self, one: int, other: int) -> Iterator[None]:
        """Lose all that two hosts send each other, in silence."""
        ends = [(self.hosts[a], self.hosts[b].address) for a, b in ((one, other), (other, one))]
        for host, address in ends:
            _shell(host, f"ip neighbour replace {address} lladdr 02:00:00:00:00:01 dev eth0 nud permanent")
        try:
            yield
        finally:
            for host, address in ends:
                _shell(host, f"ip neighbour delete {address} dev eth0")

    @contextlib.contextmanager
    def start(
        self, trace: Path, *options: Argument, processes: int = 1, own: Mapping[int, Variables] | None = None
    ) -> Iterator[list[Running]]:
        """Start so many processes on each host, as srun would. `own` has more variables for some hosts."""
        command = ["replay", trace, "--find-slow", "--rendezvous", f"{self.hosts[0].address}:{PORT}"]
        count = processes * len(self.hosts)
        launcher = {"SLURM_STEP_NUM_TASKS": count, "SLURM_JOB_ID": 7, "COMMTRACE_TOKEN": uuid.uuid4().hex}
        with contextlib.ExitStack() as stack:
            running = []
            for index in range(count):
                at = index // processes
                env = {**self.variables[at], **launcher, "SLURM_PROCID": index, **(own or {}).get(at, {})}
                running.append(
                    stack.enter_context(started(self.hosts[at].runs(*command, *self.options, *options), env))
                )
            yield running

    def run(self, trace: Path, *options: Argument, **how: Any) -> "subprocess.CompletedProcess[str]":
        """The first process's result, once all have ended with one status."""
        with self.start(trace, *options, **how) as running:
            statuses = {process.process.wait(TIMEOUT_S) for process in running}
            assert len(statuses) == 1, [process.result().stderr for process in running]
            return running[0].result()

    def search(self, trace: Path, *options: Argument, **how: Any) -> dict[str, Any]:
        """The JSON, whose names must go with the exit code."""
        result = self.run(trace, "--json", *options, **how)
        assert result.returncode in (0, 3), result.stdout + result.stderr
        report: dict[str, Any] = json.loads(result.stdout)
        assert (result.returncode == 3) == bool(report["slow_hosts"] or report["slow_links"])
        return report


@contextlib.contextmanager
def allocation(count: int, library: str, env: Variables | None = None) -> Iterator[Allocation]:
    """`library` is gloo or nccl. For gloo, each host imports torch once for all its workers."""
    variables = {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "eth0", "NCCL_IB_DISABLE": 1, **(env or {})}
    with hosts(count) as made, contextlib.ExitStack() as stack:
        if library == "nccl":
            yield Allocation(made, [variables] * count, ["--backend", "nccl"])
        else:
            # A server forks only for a client with its own CUDA variables, and a replay sets this one.
            variables |= {"CUDA_DEVICE_MAX_CONNECTIONS": 32, "TESTS_ONLY_TORCH": 1}
            servers: list[Variables] = [stack.enter_context(fork_server(variables, host.runs())) for host in made]
            yield Allocation(made, servers, ["--torch-backend", "gloo", *warm_workers()])


def _shell(host: Host, command: str) -> None:
    run(host.runs("sh", "-c", command))

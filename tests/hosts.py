"""Hosts on one switch, made of namespaces. Each has its own name, address and processes, and reaches nothing else."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import Argument, Running, run, started

PORT = 29500


@dataclass
class Host:
    name: str
    address: str
    _pid: int

    def runs(self, *command: Argument, cwd: Path = Path("/")) -> list[Argument]:
        """The command that runs `command` there."""
        return [*_enter(self._pid, "--net", "--uts", "--pid", "--mount"), "env", f"--chdir={cwd}", *command]


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    """Whatever still runs on them at the end is killed."""
    network, machine = ["unshare", "--map-root-user", "--net"], ["--uts", "--pid", "--fork", "--mount-proc"]
    if run([*network, *machine, "true"], status=None).returncode:
        pytest.skip("needs user, network, UTS and PID namespaces")
    with contextlib.ExitStack() as stack:
        switch = _hold(stack, network, "ip link add switch type bridge && ip link set switch up").process.pid
        at_switch, made = _enter(switch, "--net"), []
        for index in range(count):
            name, address = f"host{index}", f"10.77.0.{index + 1}"
            holder = _hold(stack, [*at_switch, "unshare", "--net", *machine], f"hostname {name}").process.pid
            host = Host(name, address, int(Path(f"/proc/{holder}/task/{holder}/children").read_text()))
            cable = f"ip link add {name} type veth peer name eth0 netns {holder} && ip link set {name} master switch up"
            run([*at_switch, "sh", "-c", cable])
            card = f"ip address add {address}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
            run(host.runs("sh", "-c", card))
            made.append(host)
        yield made


def rank_variables(all_hosts: list[Host], rank: int) -> dict[str, Argument]:
    """What a launcher gives the one rank of a host."""
    place: dict[str, Argument] = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": len(all_hosts)}
    return place | {"MASTER_ADDR": all_hosts[0].address, "MASTER_PORT": PORT, "GLOO_SOCKET_IFNAME": "eth0"}


def _enter(pid: int, *namespaces: str) -> list[Argument]:
    return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials", *namespaces]


def _hold(stack: contextlib.ExitStack, start: list[Argument] | list[str], setup: str) -> Running:
    holder = stack.enter_context(started([*start, "sh", "-c", f"{setup} && echo ready && exec sleep 3600"]))
    holder.until(lambda: holder.result().stdout)
    return holder

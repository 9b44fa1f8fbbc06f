"""A real Slurm on hosts that are namespaces. scripts/programs.sh unpacks Debian's packages.

Slurm's daemons listen on every interface, which here are only the hosts' own. So they need no munge either.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from hosts import Host, hosts
from support import Argument, Running, run, started

PACKAGES = Path(__file__).parents[2] / ".venvs/slurm"
CPUS, GPUS = 64, 8
# As root, Slurm would set a task's groups, which a user namespace forbids.
AS_NOBODY = ["unshare", "--map-user=65534", "--map-group=65534"]
CONFIGURATION = """
ClusterName=tests
SlurmctldHost={first.name}({first.address})
SlurmUser=nobody
SlurmdUser=nobody
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
KillWait=10
GresTypes=gpu
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


def name_as_debian_does(all_hosts: list[Host], folder: Path) -> None:
    """Each host knows the others by their addresses, and itself as 127.0.1.1."""
    for host in all_hosts:
        lines = [f"{'127.0.1.1' if other is host else other.address} {other.name}\n" for other in all_hosts]
        (names := folder / f"{host.name}.hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        run(host.runs("mount", "--bind", names, "/etc/hosts"))


@dataclass
class Slurm:
    hosts: list[Host]
    env: dict[str, Argument]
    controller: Running

    def command(self, *words: Argument, cwd: Path = Path("/")) -> list[Argument]:
        """On the first host, with Slurm's programs on the PATH."""
        path = f'PATH=$PATH:{PACKAGES}/usr/bin; exec "$@"'
        return self.hosts[0].runs(*AS_NOBODY, "sh", "-c", path, "sh", *words, cwd=cwd)

    def run(self, *words: Argument, cwd: Path = Path("/"), status: int = 0, **env: Argument) -> str:
        return run(self.command(*words, cwd=cwd), self.env | env, status=status).stdout

    def job(self, number: str) -> dict[str, str]:
        fields = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)


@contextlib.contextmanager
def slurm(nodes: int, folder: Path, env: dict[str, Argument]) -> Iterator[Slurm]:
    """Gives it once all nodes are idle. Its jobs have `env`."""
    if not (PACKAGES / "whole").exists():
        pytest.skip("needs Debian's Slurm, which scripts/programs.sh unpacks")
    (plugins,) = PACKAGES.glob("usr/lib/*/slurm-wlm")
    libraries = ":".join(map(str, filter(None, [env.get("LD_LIBRARY_PATH"), plugins])))
    env = env | {"SLURM_CONF": folder / "slurm.conf", "LD_LIBRARY_PATH": libraries}
    with hosts(nodes) as all_hosts, contextlib.ExitStack() as stack:
        name_as_debian_does(all_hosts, folder)
        _configure(all_hosts, folder, plugins)
        daemon = [*AS_NOBODY, folder / "slurmctld", "-D"]
        cluster = Slurm(all_hosts, env, stack.enter_context(started(all_hosts[0].runs(*daemon), env)))
        for host in all_hosts:
            daemon = [*AS_NOBODY, folder / "slurmd", "-D", "-N", host.name, "-d", folder / "slurmstepd"]
            stack.enter_context(started(host.runs(*daemon), env))
        idle = cluster.command("sinfo", "--noheader", "--format=%D %T")
        cluster.controller.until(lambda: run(idle, env, status=None).stdout.strip() == f"{nodes} idle", timeout=120)
        yield cluster


def _configure(all_hosts: list[Host], folder: Path, plugins: Path) -> None:
    nodes = "".join(f"NodeName={it.name} NodeAddr={it.address} CPUs={CPUS} Gres=gpu:{GPUS}\n" for it in all_hosts)
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(first=all_hosts[0], folder=folder, plugins=plugins, nodes=nodes)
    )
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    for index in range(GPUS):
        (folder / f"gpu{index}").symlink_to("/dev/null")
    # A daemon knows itself by its name, and some releases of Debian call it slurmd-wlm.
    for name in ("slurmctld", "slurmd", "slurmstepd"):
        (folder / name).symlink_to(min(PACKAGES.glob(f"usr/sbin/{name}*")))
    for name in ["state", *(host.name for host in all_hosts)]:
        (folder / name).mkdir()

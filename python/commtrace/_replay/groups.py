"""The store at which the ranks meet, and a process group for each communicator.

There is no `new_group`: that needs every rank to make every group in one order, and a replay creates each communicator
where the job did, among its own ranks only. There is a default group only for the sake of the user's functions, since
much of torch.distributed looks a rank up in it.
"""

import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commtrace._replay.brief import Brief, Comm
from commtrace._replay.hardware import Hardware

ProcessGroup = Any

# The replayer's watchdog says when a run is hung, so no library gives up by itself.
FOREVER = timedelta(days=7)
CONNECT_TIMEOUT = timedelta(seconds=30)
# A trace can come from anyone, so only the options that tune a communicator apply.
NCCL_OPTIONS = (
    "cga_cluster_size",
    "min_ctas",
    "max_ctas",
    "traffic_class",
    "collnet_enable",
    "cta_policy",
    "nvls_ctas",
)


class Groups:
    def __init__(self, brief: Brief, hardware: Hardware) -> None:
        self._brief, self._hardware = brief, hardware
        self._server = _serve(brief["listen"]) if brief["rank"] == 0 else None
        self.port: int | None = self._server.port if self._server else None
        self._local = threading.local()

    def join(self, port: int) -> None:
        """Wait for all ranks, and prepare the library for any that share a device."""
        self.port = port
        uuid = self._hardware.identify()[1]
        if uuid and self._store().add(f"device/{uuid}", 1) > 1:
            self._store().set("shared", "")
        self.meet({"start": self._brief["world_size"]})
        if self._hardware.is_nccl and self._store().check(["shared"]):
            # NCCL takes two ranks on one GPU only if it believes that they are on different hosts.
            os.environ["NCCL_HOSTID"] = f"commtrace-rank{self._brief['rank']}"
            if ipaddress.ip_address(self._brief["listen"]).is_loopback:
                os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if self._brief["custom_ops"]:
            rank, size = self._brief["rank"], self._brief["world_size"]
            store = dist.PrefixStore("world", self._store())
            dist.init_process_group(self._hardware.library, store=store, rank=rank, world_size=size, timeout=FOREVER)

    def meet(self, sizes: Mapping[str, int]) -> None:
        """Come to some meetings, and wait until each has as many ranks as its size."""
        store = self._store()
        for name, size in sizes.items():
            if store.add(f"{name}/come", 1) == size:
                store.set(f"{name}/full", "")
        store.wait([f"{name}/full" for name in sizes], FOREVER)

    def create(self, comm: Comm) -> ProcessGroup:
        hardware = self._hardware
        group, _ = c10d._new_process_group_helper(
            comm["size"],
            comm["position"],
            [],
            dist.Backend(hardware.library),
            self._store(),
            f"comm{comm['id']}",
            backend_options=_nccl_options(comm) if hardware.is_nccl else None,
            timeout=FOREVER,
            device_id=None if hardware.on_host else hardware.device,
        )
        c10d._world.pg_group_ranks[group] = {rank: position for position, rank in enumerate(comm["ranks"])}
        return group

    def _store(self) -> Any:
        """A client answers one call at a time, and a call may wait, so each lane has its own."""
        if not hasattr(self._local, "store"):
            client = dist.TCPStore(self._brief["host"], self.port, timeout=CONNECT_TIMEOUT)
            client.set_timeout(FOREVER)
            self._local.store = dist.PrefixStore(self._brief["world"], client)
        return self._local.store


def _serve(listen: str) -> Any:
    """A store on a free port of one address. Left to itself, torch would listen on all."""
    address = ipaddress.ip_address(listen)
    family, loopback = (socket.AF_INET, "127.0.0.1") if address.version == 4 else (socket.AF_INET6, "::1")
    listener = socket.create_server((listen, 0), family=family, backlog=socket.SOMAXCONN)
    host, port = loopback if address.is_unspecified else listen, listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _nccl_options(comm: Comm) -> Any:
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=comm["high_priority"])
    options._timeout = FOREVER
    for name in NCCL_OPTIONS:
        with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError):  # not set, or not in this NCCL
            setattr(options.config, name, int(comm["options"][name]))
    return options

"""Turns the stand-in's log into each device's NCCL calls, with names in place of handles."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from stand_in import read_log

TYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3 float8_e5m2".split()  # noqa: SIM905
REDUCTIONS = {-1: None, 0: "sum", 1: "product", 2: "max", 3: "min", 4: "avg"}
UNSET, NO_COLOR = -(2**31), -1


@dataclass(frozen=True)
class Op:
    function: str
    comm: str
    count: int
    dtype: str
    reduction: str | None
    peer: int | None  # or the root
    stream: int

    def __str__(self):
        details = [self.count, self.dtype, self.reduction, None if self.peer is None else f"peer {self.peer}"]
        arguments = " ".join(str(it) for it in details if it is not None)
        return f"{self.function}({arguments}) on {self.comm}, stream {self.stream}"


@dataclass(frozen=True)
class Group:
    """What lies between ncclGroupStart and its ncclGroupEnd."""

    calls: list = field(default_factory=list)

    def __str__(self):
        return "{ " + "; ".join(map(str, self.calls)) + " }"


@dataclass(frozen=True)
class Creation:
    function: str
    comm: str | None  # None for a split with no colour
    parent: str | None
    ids: int | None
    config: dict

    def __str__(self):
        details = {"parent": self.parent, "ids": self.ids} | self.config
        arguments = ", ".join(f"{name} {value}" for name, value in details.items() if value is not None)
        return f"{self.function}({arguments}) gives {self.comm or 'nothing'}"


@dataclass(frozen=True)
class Ending:
    function: str
    comm: str

    def __str__(self):
        return f"{self.function} of {self.comm}"


def name_communicators(entries):
    """`2,0#3` is the third communicator of devices 2 and 0, in that order. It is `?` if a creation did not end."""
    members = defaultdict(dict)
    for entry in entries:
        if entry["function"] == "created":
            members[entry["comm"]][entry["rank"]] = entry["device"]
    names, seen = defaultdict(lambda: "?"), Counter()
    for comm, devices in members.items():
        joined = ",".join(str(device) for _, device in sorted(devices.items()))
        seen[joined] += 1
        names[comm] = f"{joined}#{seen[joined]}"
    return names


def config_of(entry):
    """The fields of ncclConfig_t that a creation sets."""
    return {name: value for name, value in entry["config"].items() if value != UNSET}


def parse(entry, names):
    function, comm = entry["function"], names[entry["comm"]]
    if "config" in entry:
        parent = names[entry["parent"]] if "parent" in entry else None
        child = None if entry.get("color") == NO_COLOR else comm
        return Creation(function, child, parent, entry.get("ids"), config_of(entry))
    if "count" not in entry:
        return Ending(function, comm)
    reduction = REDUCTIONS.get(entry["reduction"], "premul_sum")
    peer = None if entry["peer"] < 0 else entry["peer"]
    return Op(function, comm, entry["count"], TYPES[entry["type"]], reduction, peer, entry["stream"])


def calls_by_device(log):
    """Each device's calls in the order in which they were made. A group has the place of its start."""
    entries = read_log(log)
    names, calls, open_groups = name_communicators(entries), defaultdict(list), defaultdict(list)
    for entry in entries:
        function, groups = entry["function"], open_groups[entry["thread"]]
        into = groups[-1].calls if groups else calls[entry["device"]]
        if function == "ncclGroupStart":
            groups.append(Group())
            into.append(groups[-1])
        elif function == "ncclGroupEnd":
            groups.pop()
        elif function.startswith("nccl"):
            into.append(parse(entry, names))
    return {device: made for device, made in sorted(calls.items()) if made}

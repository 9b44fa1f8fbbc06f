"""Writes the traces of a small job on GPUs that never ran, so that its times are known to the nanosecond."""

import random
from dataclasses import dataclass, field

from programs import Program

US, MS, DAY = 10**3, 10**6, 86_400 * 10**9
FIRST_DAY = 20_454 * DAY  # 2026-01-01
MIB = 1 << 20
COMPUTE, LATE = 2 * MS, 6 * MS
TRANSFER = {"all_gather": 400 * US, "all_reduce": 1000 * US, "send": 200 * US}
SITES = {"all_gather": "model.py:12", "all_reduce": "train.py:41", "send": "pipe.py:7", "wait": "train.py:44"}


@dataclass
class Run:
    """A step gathers in pairs, passes a message within each pair, and overlaps two all-reduces of the world."""

    ranks: int = 4
    steps: int = 12
    day: int = 0
    labels: dict = field(default_factory=dict)
    nccl: str = "2.28.9"
    # How many times longer compute and the all-reduces take.
    compute: float = 1
    slowdown: float = 1
    # The standard deviation of compute and transfers, as a share.
    noise: float = 0
    # This rank comes LATE to the all-reduces.
    late: int | None = None
    # This rank stops for good before the last step's all-reduces.
    stalls: int | None = None
    # Every text that a trace can hold ends with this.
    suffix: str = ""

    def save(self, folder, name="trace.jsonl"):
        self._random, self._now = random.Random(self.day), FIRST_DAY + self.day * DAY
        self._program = Program(self.ranks, backend="nccl", init="eager")
        self._set_up()
        for step in range(self.steps):
            self._step(is_cut=self.stalls is not None and step == self.steps - 1)
        return self._program.save(folder, name)

    def _set_up(self):
        program, suffix = self._program, self.suffix
        labels = {key + suffix: value + suffix for key, value in self.labels.items()}
        run = {"world_size": self.ranks, "origin": "recorded", "started_ns": self._now, "labels": labels}
        program.lines.insert(0, {"event": "run", **run})
        for first in range(0, self.ranks, 2):
            program.group([first, first + 1], backend="nccl", init="eager", description="mesh_tp" + suffix)
        self._now += 300 * MS
        for rank in program.ranks:
            program.add("process", rank=rank, host="node0" + suffix, versions={"nccl": self.nccl + suffix})
            program.add("device", rank=rank, kind="cuda", name="H100" + suffix, tracks_completion=True)
            for group, took, size in (0, 200 * MS, 512 * MIB), (1 + rank // 2, 50 * MS, 128 * MIB):
                end = self._now - (60 * MS if group == 0 else 0)
                program.add("communicator", rank=rank, t_ns=end, pg_id=group, duration_ns=took, memory_bytes=size)
            program.add("step", rank=rank, t_ns=self._now)

    def _step(self, is_cut):
        program, ranks = self._program, self._program.ranks
        ready = [self._now + self._vary(COMPUTE * self.compute) for _ in ranks]
        gathered = max(ready) + self._vary(TRANSFER["all_gather"])
        passed = gathered + 10 * US + self._vary(TRANSFER["send"])
        for rank in ranks:
            pair, (kind, peer) = 1 + rank // 2, (("send", rank + 1), ("recv", rank - 1))[rank % 2]
            key = self._op(rank, "all_gather", ready[rank], MIB, 2 * MIB, group=pair)
            self._finish(rank, key, ready[rank], gathered)
            key = self._op(rank, kind, gathered + 10 * US, MIB, group=pair, peer=peer)
            self._finish(rank, key, gathered + 10 * US, passed)

        ready = [passed + self._vary(COMPUTE * self.compute) + LATE * (rank == self.late) for rank in ranks]
        self._now = max(ready) + self._vary(TRANSFER["all_reduce"] * self.slowdown)
        for rank in ranks:
            if is_cut and rank == self.stalls:
                threads = [{"thread": 0, "frames": [{"file": "data.py" + self.suffix, "line": 9}]}]
                program.add("stall", rank=rank, t_ns=passed + 1000 * MS, since_ns=passed, threads=threads)
                continue
            large = self._op(rank, "all_reduce", ready[rank], 16 * MIB, is_async=True)
            small = self._op(rank, "all_reduce", ready[rank] + 2 * US, 256, is_async=True)
            self._finish(rank, large, ready[rank], None if is_cut else self._now, waits_at=ready[rank] + 4 * US)
            if not is_cut:
                self._finish(rank, small, self._now - 10 * US, self._now + 20 * US, waits_at=self._now)
                program.add("step", rank=rank, t_ns=self._now + 30 * US)
        self._now += 30 * US
        for rank in ranks if is_cut else []:
            program.add("end", rank=rank, t_ns=passed + 1001 * MS, state="stalled")

    def _vary(self, ns):
        return round(ns * self._random.gauss(1, self.noise))

    def _site(self, kind):
        return SITES.get(kind, SITES["send"]).replace(":", self.suffix + ":")

    def _op(self, rank, kind, at, *counts, **fields):
        return self._program.op(rank, kind, *counts, t_ns=at, site=self._site(kind), **{"is_async": True, **fields})

    def _finish(self, rank, key, ready, done, waits_at=None):
        self._program.wait(rank, key, t_ns=waits_at or ready + US, site=self._site("wait"))
        if done:
            self._program.add("done", rank=rank, key=key, done_ns=done, duration_ns=done - ready)

"""The jobs whose traces are in traces/, and the name of each trace."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from support import JOBS, WORKLOADS

TRACES = Path(__file__).parent / "traces"

STEPS = ("parameter_groups", "gathered_groups", "varying_batches")
PARALLELISMS = ("ddp", "tensor_parallel", "hsdp", "interleaved", "experts")
FLAGS = {"gloo": ["--backend", "gloo"], "nccl": ["--backend", "nccl"], "nccl-eager": ["--backend", "nccl", "--eager"]}


@dataclass(frozen=True)
class Job:
    script: str
    name: str
    backend: str
    flags: tuple = ()
    ranks: int = 4
    expected: dict | None = None
    """For a fault, its entry in the script's .json."""

    @property
    def id(self):
        return f"{self.backend}/{self.script}.{self.name}{'-fixed' * self.is_twin}"

    @property
    def is_twin(self):
        return "--fixed" in self.flags

    @property
    def twin(self):
        return replace(self, flags=("--fixed",))

    @property
    def trace(self):
        return TRACES / f"{self.id}.msgpack"

    @property
    def arguments(self):
        return [JOBS / f"{self.script}.py", self.name, *FLAGS[self.backend], *self.flags]

    @property
    def is_timed(self):
        """Whether its times are its point, so that it must run alone."""
        return self.script in ("slowdowns", "more_slowdowns", "steps", "resized") or self.name == "straggler"


def faults(script):
    for name, expected in json.loads((JOBS / f"{script}.json").read_text()).items():
        if "--eager" in expected.get("flags", ()):
            backends = ["nccl-eager"]
        else:
            backends = dict.fromkeys([*expected["seen"], "nccl"])
        yield from (Job(script, name, backend, expected=expected) for backend in backends)


def slowdowns(script):
    for name, expected in json.loads((JOBS / f"{script}.json").read_text()).items():
        ranks = expected.get("ranks", 4)
        for backend in ("gloo", "nccl") if script == "slowdowns" else ["nccl" if ranks == 1 else "gloo"]:
            job = Job(script, name, backend, ranks=ranks)
            yield from (job, job.twin)


RESIZED = [Job("resized", factor, "gloo", ranks=2) for factor in ("1", "4")]


def all_jobs():
    return [
        *faults("faults"),
        *faults("harder_faults"),
        *faults("side_faults"),
        *faults("reported_faults"),
        *(Job("workloads", name, backend, ("--steps", "5")) for name in WORKLOADS for backend in FLAGS),
        *slowdowns("slowdowns"),
        *slowdowns("more_slowdowns"),
        *(Job("steps", name, backend, ranks=2) for name in STEPS for backend in ("gloo", "nccl")),
        *(Job("parallelisms", name, it, ("--steps", "30")) for name in PARALLELISMS for it in ("gloo", "nccl")),
        *RESIZED,
    ]

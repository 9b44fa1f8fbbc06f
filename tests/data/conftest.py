import json
from dataclasses import dataclass
from pathlib import Path

import pytest

import stand_in
from diagnoses import forked
from support import run


@dataclass
class Run:
    trace: Path

    def result(self, rank=0):
        return json.loads(Path(f"{self.trace}-{rank}.json").read_text())


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory, request):
    """Gives the run of one of `names`, all of which are run together the first time."""
    folders = {}

    def of(job, ranks, backend, names, name):
        key = (job, backend, *names)
        if key not in folders:
            folder, is_faked = tmp_path_factory.mktemp("runs"), backend == "stand-in"
            env = request.getfixturevalue("stand_in_server") | stand_in.for_torch() if is_faked else {}
            run(forked(job, folder, "nccl" if is_faked else backend, *names, ranks=ranks), env)
            folders[key] = folder
        assert name in names
        return Run(folders[key] / name)

    return of

"""The classes of Work that backends bring: each has its waits seen, or is left alone with a note."""

import importlib.util
import textwrap
from pathlib import Path

import pytest

import commtrace
from diagnoses import check
from support import JOBS, has_torch, run, warm
from traces import assert_sound

START = """
import ctypes, os, sys, torch, torch.distributed as dist, commtrace
from commtrace import _native
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not has_torch():
        pytest.skip("needs torch's headers")
    folder, torch = tmp_path_factory.mktemp("works"), Path(importlib.util.find_spec("torch").origin).parent
    build = ["c++", "-std=c++20", "-w", "-shared", "-fPIC", "-I", torch / "include", JOBS / "works.cc"]
    link = ["-L", torch / "lib", "-ltorch_cpu", "-lc10"]
    run([*build, *link, "-o", folder / "same.so"])
    run([*build, *link, "-DOTHER_HEADERS", "-o", folder / "other.so"])
    run([*build, *link, "-DOTHER_HEADERS", "-fno-rtti", "-o", folder / "untyped.so"])
    return folder


@pytest.mark.parametrize(
    ("library", "name", "fault"),
    [
        ("same", "Plain", None),
        ("same", "Long", None),
        ("same", "MixedAfter", None),
        ("same", "Endless", "has too many virtual functions"),
        ("same", "MixedBefore", "has another base before c10d::Work"),
        ("same", "Diamond", "has a virtual base"),
        ("same", "Mixin", "is no c10d::Work"),
        ("other", "Long", "was built for another torch"),
        ("untyped", "Long", "has no run-time type"),
    ],
)
def test_a_vtable_is_replaced_only_if_it_is_as_expected(libraries, tmp_path, library, name, fault):
    script = f"""
        works = ctypes.CDLL("{libraries}/{library}.so")
        works.make.restype, works.finish.restype = ctypes.POINTER(ctypes.c_size_t), ctypes.c_bool
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with commtrace.record("{tmp_path}", hook="native"):
            # The op is gloo's, and the Work under test stands for it. A ctypes object begins with its address too.
            work, real = works.make(b"{name}"), dist.all_reduce(torch.ones(1), async_op=True)
            vtable = work[0]
            _native.Handle.of(real).attach(work.contents, True)
            print(work[0] != vtable, {name == "Mixin"} or works.finish(work))
        real.wait()
    """
    assert run(warm("-c", START + textwrap.dedent(script))).stdout.split() == [str(fault is None), "True"]
    (rank,) = commtrace.load(tmp_path).ranks
    assert [wait.key for wait in rank.waits] == ([] if fault else [rank.ops[0].key])
    assert [note["text"].endswith(fault) for note in rank.events("note")] == ([True] if fault else [])
    assert check(tmp_path)["findings"] == []


def test_the_waits_on_a_work_of_a_python_backend_are_seen(tmp_path, hook):
    script = f"""
        Backend = torch._C._distributed_c10d.Backend
        if not os.path.exists(torch.__path__[0] + "/include/torch/csrc/distributed/c10d/py/PyBackend.hpp"):
            sys.exit(print("absent"))

        class Done(dist.Work):
            def wait(self, timeout=None):
                print("waited")
                return True

        class InPython(Backend):
            def allreduce(self, tensors, options=None):
                return Done()

            def getBackendName(self):
                return "inpython"

        dist.Backend.register_backend("inpython", lambda _, rank, size, __: InPython(rank, size), devices="cpu")
        with commtrace.record("{tmp_path}", hook="{hook}"):
            dist.init_process_group("inpython", store=dist.HashStore(), rank=0, world_size=1)
            dist.all_reduce(torch.ones(1), async_op=True).wait()
    """
    output = run(warm("-c", START + textwrap.dedent(script))).stdout
    if output == "absent\n":
        pytest.skip("this torch has no backends in Python")
    trace = commtrace.load(tmp_path)
    assert (output, len(trace.ranks[0].ops), len(trace.ranks[0].waits)) == ("waited\n", 1, 1)
    assert_sound(trace, hook)

"""The profiler plugin that commtrace's displaces is told what NCCL would have told it, and the trace is whole."""

import functools
import importlib.util
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

import commtrace
from support import python, run
from traces import open_calls

PLUGIN = Path(commtrace.__file__).with_name("libnccl_profiler_commtrace.so")
TYPES = "Group Coll P2p ProxyOp ProxyStep ProxyCtrl KernelCh Net GroupApi CollApi P2pApi KernelLaunch CeColl"
BITS = {name: 1 << bit for bit, name in enumerate(TYPES.split())}
EVERYTHING = sum(BITS.values())
WHERE = ["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)]
WITHOUT_OURS = {"COMMTRACE_DIR": "", "COMMTRACE_NCCL_DIRECT": 0}

ONE_CALL = 'call("AllReduce", comm := nccl.join(b"a", 1, 0)); nccl("ncclCommDestroy", comm)'
CALLS = """
    first, second = nccl.join(b"a", 1, 0), nccl.join(b"b", 1, 0)
    call("AllReduce", first, count=1)
    call("Broadcast", second, count=2, dtype=9)
    with nccl.group():
        call("Send", first, count=3)
        call("Recv", first, count=3)
    cuda.cuStreamBeginCapture_v2(stream, 0)
    call("AllGather", second, count=4)
    call("Send", second, count=5)
    cuda.cuStreamEndCapture(stream, None)
    with nccl.group():  # which waits for the launch
        pass
    cuda.cuGraphLaunch(None)
    cuda.cuGraphLaunch(None)
    nccl("ncclCommDestroy", first)
    nccl("ncclCommDestroy", second)
"""


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Gives the tests' own plugin, for a version of the interface."""
    folder = tmp_path_factory.mktemp("plugins")

    @functools.cache
    def build(version=5):
        source, library = Path(__file__).with_name("other_plugin.c"), folder / f"libnccl-profiler-v{version}.so"
        run(["cc", "-shared", "-fPIC", "-pthread", f"-DVERSION={version}", source, "-o", library])
        return library

    return build


@pytest.fixture
def told(job, other, tmp_path):
    """Runs a script, and gives the other plugin's log."""

    def log_of(script, version=5, mask=EVERYTHING, **env):
        env = {"NCCL_PROFILER_PLUGIN": other(version), "OTHER_LOG": tmp_path, "OTHER_MASK": mask} | env
        (tmp_path / "0.log").write_text("")
        command, env = job(script, **env)
        assert run(command, {name: value for name, value in env.items() if value is not None}).stderr == ""
        return (tmp_path / "0.log").read_text().splitlines()

    return log_of


def assert_has_the_calls(folder):
    (rank,) = commtrace.load(folder).ranks
    assert [(op.kind, op.peer) for op in rank.ops] == [
        ("all_reduce", None),
        ("broadcast", None),
        ("send", 0),
        ("recv", 0),
        ("all_gather", None),
        ("send", 0),
    ]
    assert [done.get("algorithm") for done in rank.events("done")] == ["RING", "RING", None]
    assert (rank.end.state, open_calls(rank)) == ("finished", [])


def test_the_events_of_one_call(told):
    call = "/GroupApi(1)/CollApi(AllReduce,8)"
    op = f"{call}/Coll(AllReduce,8,ncclFloat32,0,1,16,RING,LL128,/Group(1))"
    assert told(ONE_CALL, mask=BITS["Coll"] | BITS["KernelCh"]) == [
        "init 0 of 1",
        "start 1 /GroupApi(1)",
        "state 23 0 /GroupApi(1)",
        f"start 1 {call}",
        f"stop {call}",
        "state 24 0 /GroupApi(1)",
        "start 1 /Group(1)",
        f"start 1 {op}",
        f"stop {op}",
        "stop /Group(1)",
        f"start 1 {op}/KernelCh()",
        f"state 22 0 {op}/KernelCh()",
        f"stop {op}/KernelCh()",
        "stop /GroupApi(1)",
        "finalize 1",
        "unload",
    ]


@pytest.mark.parametrize("mask", [0, EVERYTHING, *BITS.values()], ids=["none", "all", *BITS])
def test_each_mask_gives_the_same_events_as_alone(told, tmp_path, mask):
    alone = told(CALLS, mask=mask, STAND_IN_VERSION=6, version=6, **WITHOUT_OURS)
    assert told(CALLS, mask=mask, STAND_IN_VERSION=6, version=6) == alone
    assert any(line.startswith("start") for line in alone) == (mask != 0)
    assert_has_the_calls(tmp_path)


@pytest.mark.parametrize(
    "env",
    [
        {"STAND_IN_PXN": 1},
        {"OTHER_CONTEXT": "same"},
        {"OTHER_CONTEXT": "null"},
        {"OTHER_FAULT": "errs"},
        {"OTHER_FAULT": "drops"},
        {"STAND_IN_VERSION": 7},
        {"STAND_IN_VERSION": 7, "version": 7},
        {"STAND_IN_VERSION": 7, "version": 6, "STAND_IN_COPIES": "Reduce"},
    ],
    ids=str,
)
def test_the_events_are_the_same_whatever_the_other_plugin_makes_of_them(told, tmp_path, env):
    assert told(CALLS, **env) == told(CALLS, **env, **WITHOUT_OURS)
    assert_has_the_calls(tmp_path)


def test_a_launch_on_another_thread_has_its_parents(told, tmp_path):
    assert sorted(told(CALLS, STAND_IN_LATE=1)) == sorted(told(CALLS, STAND_IN_LATE=1, **WITHOUT_OURS))
    assert_has_the_calls(tmp_path)


@pytest.mark.parametrize("version", [5, 6])
def test_copy_engines_are_told_of_in_the_versions_that_have_them(told, version):
    log = told(ONE_CALL, version, STAND_IN_VERSION=6, STAND_IN_COPIES="AllReduce")
    assert ("start 1 /GroupApi(1)/CollApi(AllReduce,8)/CeColl()" in log) == (version == 6)


def as_for_version(version, line):
    """A line of a plugin of version 5 as an earlier one has it, or None."""
    absent = ["Api", "KernelLaunch"] + ["KernelCh", "Net"] * (version < 3)
    if any(name in line.rpartition(")/")[2].partition("(")[0] for name in absent):
        return None
    if version < 4 and line.startswith(("state 19", "state 22")):
        return None
    line = re.sub(r"/GroupApi.*Api\(.*?\)(/\w+\(.*?,)(/Group\(\d+\))", r"\2\1", line)
    if version < 4:
        line = line.replace("state 9 512", "state 9 0").replace("of 1", "of 0")
    numbers = {"Broadcast": 0, "AllGather": 2, "AllReduce": 4, "Send": 6, "Recv": 7, "RING": 1, "LL128": 1}
    numbers |= {"ncclFloat32": 7, "ncclBfloat16": 9}
    return re.sub(r"\w+", lambda word: str(numbers.get(word[0], word[0])), line) if version == 1 else line


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_earlier_version_gets_the_events_that_it_has_in_its_own_form(told, tmp_path, version):
    expected = [as_for_version(version, line) for line in told(CALLS, **WITHOUT_OURS)]
    assert told(CALLS, version) == list(filter(None, expected))
    assert_has_the_calls(tmp_path)


def test_a_change_of_the_mask_holds_from_the_next_call_and_a_graph_keeps_that_of_its_capture(told, tmp_path, other):
    script = f"""
        comm, other = nccl.join(b"a", 1, 0), ctypes.CDLL("{other()}")
        for count, mask in enumerate([0, 2050, 4, 0, 0, 66, 66, 0, 66]):
            other.set_mask(mask)
            call("AllReduce", comm, count=count)
        cuda.cuStreamBeginCapture_v2(stream, 0)
        call("AllReduce", comm, count=9)
        cuda.cuStreamEndCapture(stream, None)
        other.set_mask(0)
        cuda.cuGraphLaunch(None)
    """
    alone = told(script, mask=0, **WITHOUT_OURS)
    # NCCL has chosen a call's kernel events before it tells any plugin of the call.
    too_late = [line for line in alone if re.search(r"AllReduce,[58]\).*KernelCh", line)]
    assert told(script, mask=0) == [line for line in alone if line not in too_late]
    assert len(too_late) == 6
    assert len(commtrace.load(tmp_path).ops) == 10


def test_a_graph_keeps_its_parents_when_those_of_other_calls_are_forgotten(told, tmp_path):
    script = """
        comm = nccl.join(b"a", 1, 0)
        cuda.cuStreamBeginCapture_v2(stream, 0)
        call("Send", comm)
        cuda.cuStreamEndCapture(stream, None)
        for _ in range(40_000):
            call("Broadcast", comm)
        cuda.cuGraphLaunch(None)
    """
    log = told(script, mask=BITS["P2p"], COMMTRACE_TIMING="off")
    assert log[-4].startswith("start 1 /GroupApi(1)/P2pApi(Send,8)/P2p(")
    assert commtrace.load(tmp_path).ops[0].peer == 0


def test_a_communicator_that_the_other_plugin_refuses_is_recorded_and_it_gets_the_next(told, tmp_path):
    log = told(CALLS, OTHER_FAULT="refuses")
    assert {line.split()[1] for line in log if line.startswith(("start", "finalize"))} == {"2"}
    assert [line for line in log if "AllReduce" in line or "stranger" in line] == []
    assert_has_the_calls(tmp_path)


def test_the_other_plugin_goes_on_where_nothing_can_be_recorded(told, job, other, tmp_path):
    alone = told(CALLS, **WITHOUT_OURS)
    (tmp_path / "0.log").unlink()
    env = {"NCCL_PROFILER_PLUGIN": other(), "OTHER_LOG": tmp_path, "OTHER_MASK": EVERYTHING}
    assert "goes on unrecorded" in run(*job(CALLS, COMMTRACE_DIR="/proc/nowhere", COMMTRACE_SPOOL="off", **env)).stderr
    assert (tmp_path / "0.log").read_text().splitlines() == alone


def test_the_other_plugin_is_loaded_anew_after_the_last_communicator(told):
    twice = f'{ONE_CALL}; nccl("ncclCommDestroy", nccl.join(b"b", 1, 0))'
    log = told(twice)
    assert (log, log.count("unload")) == (told(twice, **WITHOUT_OURS), 2)


@pytest.mark.parametrize("name", ["absent", "/absent/plugin.so", "cut"])
def test_a_plugin_that_cannot_be_loaded_costs_a_warning(job, tmp_path, other, stand_ins, name):
    (tmp_path / "libnccl-profiler-cut.so").write_bytes(other().read_bytes()[:100])
    result = run(*job(CALLS, NCCL_PROFILER_PLUGIN=name, LD_LIBRARY_PATH=f"{stand_ins}:{tmp_path}"))
    (warning,) = result.stderr.splitlines()
    assert f'plugin "{name}" gets no events' in warning
    assert_has_the_calls(tmp_path)


@pytest.mark.parametrize(
    ("files", "env", "is_found"),
    [
        (["libnccl-profiler-x.so"], {"NCCL_PROFILER_PLUGIN": "x"}, True),
        (["libx.so"], {"NCCL_PROFILER_PLUGIN": "libx.so"}, True),
        (["libx.so"], {"NCCL_PROFILER_PLUGIN": "STATIC_PLUGIN", "LD_PRELOAD": "libx.so"}, True),
        (["libx.so"], {"NCCL_CONF_FILE": "profiler.conf"}, True),
        (["libx.so"], {"NCCL_CONF_FILE": "profiler.conf", "NCCL_PROFILER_PLUGIN": "none"}, False),
        (["libx.so"], {"NCCL_CONF_FILE": "profiler.conf", "NCCL_PROFILER_PLUGIN": ""}, False),
        (["libnccl-profiler.so"], {}, True),
        (["libnccl-profiler.so"], {"NCCL_PROFILER_PLUGIN": ""}, True),
        (["libnccl-profiler.so"], {"NCCL_PROFILER_PLUGIN": "NONE"}, False),
        (["libnccl-net.so"], {"LOADED": "libnccl-net.so"}, True),
        (["libnccl-net.so"], {}, False),
        (["libnccl-net-x.so"], {"NCCL_CONF_FILE": "net.conf", "LOADED": "libnccl-net-x.so"}, True),
        (["libnccl-net-x.so", "libnccl-net-y.so"], {"NCCL_NET_PLUGIN": "z,x,y", "LOADED": "libnccl-net-x.so"}, True),
    ],
    ids=str,
)
def test_the_other_plugin_is_found_as_nccl_finds_it(told, other, stand_ins, tmp_path, files, env, is_found):
    """LOADED is the net plugin that NCCL has settled on."""
    (tmp_path / "profiler.conf").write_text("NCCL_DEBUG=WARN\nNCCL_PROFILER_PLUGIN=libx.so\n")
    (tmp_path / "net.conf").write_text("NCCL_NET_PLUGIN=x\n")
    for name in files:
        shutil.copy(other(), tmp_path / name)
    env = {name: tmp_path / value if value.endswith(".conf") else value for name, value in env.items()}
    script = f'ctypes.CDLL(os.environ.get("LOADED")); {ONE_CALL}'
    log = told(script, **{"NCCL_PROFILER_PLUGIN": None, "LD_LIBRARY_PATH": f"{stand_ins}:{tmp_path}"} | env)
    assert ("finalize 1" in log, len(commtrace.load(tmp_path).ops)) == (is_found, 1)


def test_a_copy_of_our_own_is_no_other_plugin(told, stand_ins, tmp_path):
    shutil.copy(PLUGIN, tmp_path / "libnccl-profiler.so")
    assert told(CALLS, NCCL_PROFILER_PLUGIN=None, LD_LIBRARY_PATH=f"{stand_ins}:{tmp_path}") == []
    assert_has_the_calls(tmp_path)


@pytest.mark.parametrize("version", [2, 4])
def test_an_nccl_too_old_for_ours_finds_the_other_plugins_own_table(other, version):
    script = f"""
import ctypes
ours, theirs = ctypes.CDLL("{PLUGIN}"), ctypes.CDLL("{other(version)}")
lookup = ctypes.CDLL(None).dlsym
lookup.restype, lookup.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
for library in (ours, theirs):
    print([lookup(library._handle, b"ncclProfiler_v%d" % version) for version in (4, 3, 2, 1)])
"""
    result = run([sys.executable, "-c", script], {"COMMTRACE_OTHER_PROFILER_PLUGIN": other(version)})
    through_ours, direct = result.stdout.splitlines()
    assert (through_ours, direct.count("None"), result.stderr.count("needs NCCL 2.28")) == (direct, 3, 1)


def test_a_block_passes_the_events_on_and_restores_the_variables(told, stand_ins, tmp_path):
    script = f"""
        import commtrace, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        before = dict(os.environ)
        with commtrace.record("{tmp_path}", nccl_direct=True):
            {ONE_CALL}
        assert dict(os.environ) == before
    """
    env = WITHOUT_OURS | {"STAND_IN_NCCL": stand_ins / "libnccl.so.2"}
    assert told(script, **env) == told(ONE_CALL, **WITHOUT_OURS)
    assert [op.kind for op in commtrace.load(tmp_path).ops] == ["all_reduce"]


def test_a_program_without_python_passes_the_events_on(other, stand_ins, tmp_path):
    libraries = [f"-L{stand_ins}", "-Wl,--no-as-needed", "-l:libnccl.so.2", "-l:libcuda.so.1"]
    run(["c++", Path(__file__).with_name("program.cc"), "-o", program := tmp_path / "program", *libraries])
    env = {"LD_LIBRARY_PATH": stand_ins, "NCCL_PROFILER_PLUGIN": other(), "OTHER_MASK": EVERYTHING}
    alone, beside = run_alone_and_beside([program], env, "OTHER_LOG", tmp_path)
    assert lines_in(beside) == lines_in(alone) != {}
    assert len(commtrace.load(tmp_path / "trace.msgpack").ops) == 4 * 15


def run_alone_and_beside(command, env, folder_variable, tmp_path):
    """Gives the folders that the other plugin has written to."""
    folders = tmp_path / "alone", tmp_path / "beside"
    record = ["commtrace", "record", "--nccl-direct", "--timing", "on", "-o", tmp_path / "trace.msgpack", "--"]
    for folder, launcher in zip(folders, ([], record), strict=True):
        folder.mkdir()
        run([*launcher, *command], env | {folder_variable: "."}, cwd=folder, timeout=120)
    return folders


def lines_in(folder):
    return Counter(line for file in folder.iterdir() for line in file.read_text().splitlines())


def machine(where, stand_ins):
    if where == "stand-in":
        return {"LD_LIBRARY_PATH": stand_ins, "STAND_IN_NCCL": stand_ins / "libnccl.so.2"}
    package, *_ = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
    return {"LD_LIBRARY_PATH": f"{package}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"}


def assert_has_the_jobs_calls(path, through_torch=()):
    trace = commtrace.load(path)
    assert (trace.warnings, len(trace.ranks)) == ([], 2)
    for rank in trace.ranks:
        exchange = [("send", 1 - rank.rank), ("recv", 1 - rank.rank)]
        expected = [("all_reduce", None), ("broadcast", None), *exchange, ("all_gather", None), *exchange]
        assert [(op.kind, op.peer) for op in rank.ops] == [*expected, *through_torch]
        assert all(op.ready_ns <= op.done_ns for op in rank.ops[:4])
        assert all("algorithm" in done for done in rank.events("done")[:2])
        assert (rank.end.state, open_calls(rank)) == ("finished", [])


@pytest.mark.parametrize(
    ("where", "version"), [("stand-in", 5), *(pytest.param("gpu", it, marks=pytest.mark.gpu) for it in range(1, 6))]
)
def test_two_ranks_tell_each_version_the_same_as_alone(other, stand_ins, tmp_path, where, version):
    """The proxy thread's own events depend on timing, as do how often it reports a state and its size then."""
    env = {"NCCL_PROFILER_PLUGIN": other(version), "OTHER_MASK": EVERYTHING & ~BITS["ProxyCtrl"], "PAUSE_S": 0.05}
    folders = run_alone_and_beside(python("profiled.py"), machine(where, stand_ins) | env, "OTHER_LOG", tmp_path)
    alone, beside = (
        {re.sub(r"^(state \d+) \d+", r"\1", it): it.startswith("state") or count for it, count in lines_in(at).items()}
        for at in folders
    )
    assert beside == alone
    assert sum(count for it, count in alone.items() if re.match(r"start.*/Coll\([^/]*(/Group\(\d+\))?\)$", it)) == 2 * 4
    assert any("ProxyStep" in line for line in alone)
    assert_has_the_jobs_calls(tmp_path / "trace.msgpack")


NCCLS_PLUGINS = {
    "example": (
        {"NCCL_PROFILE_EVENT_MASK": 4095 & ~BITS["ProxyCtrl"], "NCCL_PROFILE_DUMP_FILE": "events"}
        # It takes half a gigabyte of address space for each op.
        | {"NCCL_PROFILE_COLL_POOL_SIZE": 8, "NCCL_PROFILE_P2P_POOL_SIZE": 16},
        r'"(name|cat|ph|count|Count|Datatype|Algorithm|Protocol|Rank|Peer|Channel|Steps?|GraphCaptured)": ?([^,}]*)',
    ),
    "inspector": (
        {"NCCL_INSPECTOR_ENABLE": 1, "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS": 500},
        r'"(rank|n_ranks|coll|coll_msg_size_bytes)":([^,}]*)',
    ),
}


@pytest.mark.parametrize("name", NCCLS_PLUGINS)
@pytest.mark.parametrize("where", WHERE)
def test_nccls_own_plugins_write_the_same_as_alone(stand_ins, tmp_path, where, name):
    """TESTS_NCCL_PLUGINS is a folder with builds of those in NCCL 2.28's ext-profiler/."""
    if "TESTS_NCCL_PLUGINS" not in os.environ:
        pytest.skip("needs TESTS_NCCL_PLUGINS")
    plugin = Path(os.environ["TESTS_NCCL_PLUGINS"], f"libnccl-profiler-{name}.so").resolve()
    settings, lasting_fields = NCCLS_PLUGINS[name]
    env = machine(where, stand_ins) | settings | {"NCCL_PROFILER_PLUGIN": plugin, "PAUSE_S": 0.3}
    command = python("profiled.py", "nccl" if where == "gpu" else "gloo")
    folders = run_alone_and_beside(command, env, "NCCL_INSPECTOR_DUMP_DIR", tmp_path)
    alone, beside = (Counter(str(re.findall(lasting_fields, it)) for it in lines_in(at).elements()) for at in folders)
    print(f"{name}: {alone.total()} lines alone and {beside.total()} beside commtrace")
    assert beside == alone
    assert all(any(function in line for line in alone) for function in ("AllReduce", "Broadcast", "AllGather"))
    assert_has_the_jobs_calls(tmp_path / "trace.msgpack", [("all_reduce", None)])
